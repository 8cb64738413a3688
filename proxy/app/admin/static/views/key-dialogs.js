// Creating, editing and revoking a key. The server checks every value, and its words are shown as they come.

import { call } from "../api.js";
import { fill, h } from "../dom.js";
import { alertLine, attempt, closeButton, dialog, field, select } from "../parts.js";
import { refresh } from "../route.js";

const PERIODS = ["month", "week", "day"].map((period) => [period, `Each ${period}`]);
const DOLLARS = { type: "number", min: 0, step: "any", placeholder: "No limit" };
const COUNT = { type: "number", min: 1, placeholder: "No limit" };

const path = (name) => `keys/${encodeURIComponent(name)}`;

function inputs(key) {
  const input = (name, attributes) => h("input", { name, value: key[name], ...attributes });
  return [
    field("Team", input("team", { placeholder: "None" })),
    field("Expires", input("expires", { type: "date", value: key.expires?.slice(0, 10) })),
    field("Budget ($)", input("budgetUsd", DOLLARS)),
    field("Budget period", select("budgetPeriod", PERIODS, key.budgetPeriod)),
    field("Session budget ($)", input("sessionBudgetUsd", DOLLARS)),
    field("Requests at once", input("maxStreams", COUNT)),
    field("Requests a minute", input("requestsPerMinute", COUNT)),
    field("Tokens a minute", input("tokensPerMinute", COUNT)),
    field(
      "Models",
      input("models", { value: key.models?.join(", "), placeholder: "All" }),
      "Such as claude-sonnet-*, claude-haiku-*",
    ),
    h(
      "label.check",
      h("input", { name: "ownCredential", type: "checkbox", checked: Boolean(key.ownCredential) }),
      "Brings their own subscription or API key",
    ),
  ];
}

/** The form as the API's fields. A blank is `null`, which clears one. */
function read(form) {
  function valueOf({ name, type, value, checked }) {
    if (type === "checkbox") return checked;
    if (!value.trim()) return null;
    if (name === "models") return value.split(/[\s,]+/).filter(Boolean);
    return type === "number" ? Number(value) : value.trim();
  }
  return Object.fromEntries([...form.elements].filter(({ name }) => name).map((input) => [input.name, valueOf(input)]));
}

/** `save` gets only the fields that were changed, so that the rest keep the form they have in the config file. */
function formDialog(title, content, button, save) {
  const alert = alertLine();
  const onsubmit = attempt(alert, () => {
    const changes = Object.entries(read(form)).filter(([name, value]) => String(value) !== String(before[name]));
    return save(Object.fromEntries(changes));
  });
  const form = h("form", { onsubmit }, content, alert, h("div.actions", closeButton("Cancel"), button));
  const before = read(form);
  dialog(title, form);
}

export function createKey(existing) {
  const name = field("Name", h("input", { name: "name", required: true, pattern: ".*\\S.*", autocomplete: "off" }));
  const content = [
    !existing.length && h("p.note", "This is the first key. From now on, callers without one are refused."),
    name,
    h("div.fields", inputs({})),
  ];
  formDialog("New key", content, h("button.primary", "Create key"), async ({ name, ...body }) => {
    const response = await call("PUT", path(name), { body, headers: { "if-none-match": "*" } });
    const { key } = await response.json();
    refresh();
    showSecret(name, key, body.ownCredential);
  });
}

function showSecret(name, secret, hasOwnCredential) {
  const credential = hasOwnCredential
    ? `ANTHROPIC_CUSTOM_HEADERS="seamline-key: ${secret}"`
    : `ANTHROPIC_AUTH_TOKEN=${secret}`;
  const text = `export ANTHROPIC_BASE_URL=${new URL("..", location).href.slice(0, -1)}\nexport ${credential}`;
  const alert = alertLine();
  const copy = h("button.primary", { autofocus: true }, "Copy"); // or a second Enter would close it, and lose the key
  copy.onclick = attempt(alert, () => navigator.clipboard.writeText(text).then(() => fill(copy, "Copied")));
  dialog(
    `The key for ${name}`,
    h("p", "Hand these lines to its user. Seamline keeps only a hash, so this is the one time that the key is shown."),
    h("code.block.secret", text),
    alert,
    h("div.actions", closeButton("Done"), navigator.clipboard && copy), // browsers have no clipboard on plain HTTP
  );
}

export function editKey(key) {
  formDialog(`Edit ${key.name}`, h("div.fields", inputs(key)), h("button.primary", "Save"), (body) =>
    call("PATCH", path(key.name), { body }).then(refresh),
  );
}

export function revokeKey({ name }) {
  const warning = h("p", "Its next request is refused, and it cannot be restored. What it spent stays in the ledger.");
  formDialog(`Revoke ${name}?`, warning, h("button.primary.danger", "Revoke key"), () =>
    call("DELETE", path(name)).then(refresh),
  );
}
