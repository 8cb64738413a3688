// Creating, editing, rotating and revoking a key. A write names the version that the reader saw, so none is overwritten.

import { call, get, json } from "../api.js";
import { fill, h } from "../dom.js";
import { usd } from "../format.js";
import { alertLine, attempt, closeButton, dialog, field, notice } from "../parts.js";
import { baseUrl, refresh } from "../route.js";
import { inForce, otherLimits } from "./budget.js";
import { clearMistakes, differences, Mistake, readName, settingsForm, showAtField } from "./key-form.js";

const path = (name) => `keys/${encodeURIComponent(name)}`;

/** `save` may resolve to a function, which runs once the dialog has closed. */
function formDialog(title, content, button, save) {
  const alert = alertLine();
  let isSending = false;
  const onsubmit = attempt(alert, async () => {
    clearMistakes(form);
    isSending = true;
    try {
      const then = await save();
      isSending = false;
      if (!box.open) notice(`${title.replace(/\?$/, "")}: this was done after all.`);
      box.close();
      refresh();
      then?.();
    } catch (error) {
      if (!box.open) notice(`${title.replace(/\?$/, "")}: ${error.message}`);
      else if (!showAtField(form, error)) throw error;
    } finally {
      isSending = false;
    }
  });
  const actions = h("div.actions", closeButton("Cancel"), button);
  const form = h("form", { onsubmit, novalidate: true }, content, alert, actions);
  const box = dialog(title, form);
  box.addEventListener("close", () => {
    if (isSending)
      notice("The change had already been sent, and may still be made. Closing the dialog cannot undo it.");
  });
}

/** A writer for one key. After a refusal it says what changed, and a second try is against that. */
function writer(key, etag, onChanged) {
  return async (method, suffix = "", body = undefined) => {
    try {
      return await json(await call(method, path(key.name) + suffix, { body, headers: { "if-match": etag } }));
    } catch (error) {
      if (error.status !== 412) throw error;
    }
    refresh();
    const answer = await call("GET", path(key.name)).catch((error) => {
      throw error.status === 404 ? new Error("This key has changed: it has been revoked. Nothing was saved.") : error;
    });
    const present = await json(answer);
    const changes = differences(key, present).join("; ") || "it has a new secret";
    [key, etag] = [present, answer.headers.get("etag").replace(/^W\//, "")]; // a proxy that compresses weakens it
    onChanged?.(present);
    throw new Error(`This key has changed: ${changes}. Nothing was saved. Check it, and try again.`);
  };
}

export function createKey() {
  const name = h("input", { name: "name", autocomplete: "off" });
  const settings = settingsForm({});
  const [firstNote, nameHint] = [h("p.note", { hidden: true }), h("span")];
  function advise({ needsKey, issuers = [] }) {
    fill(firstNote, "This is the first key. From now on, callers without one are refused.").hidden = needsKey;
    if (issuers.length) fill(nameHint, `A name such as ${issuers[0]}:NAME overrides that person's settings.`);
  }
  get("me").then(advise, () => {}); // saving reports a failure
  const content = [firstNote, field("Name", name, nameHint), settings.element];
  formDialog("New key", content, h("button.primary", "Create key"), async () => {
    const [url, body] = [path(readName(name.value)), settings.changes()];
    const answer = await call("PUT", url, { body, headers: { "if-none-match": "*" } }).catch((error) => {
      throw error.status === 412 ? new Mistake("name", error.message) : error;
    });
    const made = await json(answer);
    return () => (made.key ? showSecret(made) : notice(`${made.name} signs in as before. ${limitsOf(made)}`));
  });
}

function limitsOf(made) {
  const key = inForce(made);
  const budget = key.budgetUsd == null ? "No budget" : `${usd(key.budgetUsd)} a ${key.budgetPeriod ?? "month"}`;
  return `Limits: ${[budget, ...otherLimits(key), ...(key.disabled ? ["Disabled"] : [])].join(" · ")}`;
}

function showSecret(made) {
  const credential = made.ownCredential
    ? `ANTHROPIC_CUSTOM_HEADERS="seamline-key: ${made.key}"`
    : `ANTHROPIC_AUTH_TOKEN=${made.key}`;
  const text = `export ANTHROPIC_BASE_URL=${baseUrl()}\nexport ${credential}`;
  const alert = alertLine();
  const copy = h("button.primary", "Copy");
  copy.onclick = attempt(alert, () => navigator.clipboard.writeText(text).then(() => fill(copy, "Copied")));
  const box = dialog(
    `The key for ${made.name}`,
    h("p", "Hand these lines to its user. Seamline keeps only a hash, so this is the one time that the key is shown."),
    // The focus begins here, since a second Enter on Done would lose the key.
    h("code.block.secret", { tabindex: 0, autofocus: true }, text),
    h("p.limits", limitsOf(made)),
    alert,
    h("div.actions", closeButton("Done"), navigator.clipboard && copy), // browsers have no clipboard on plain HTTP
  );
  function stay(event) {
    event.preventDefault();
    fill(alert, "This key cannot be shown again. Copy it, and then choose Done.");
  }
  box.classList.add("keeps");
  box.addEventListener("cancel", stay);
  // Browsers let a page refuse only the first cancel, so the key itself is stopped too.
  box.addEventListener("keydown", (event) => event.key === "Escape" && stay(event));
}

/** Only changed fields are sent, so that the rest keep the form that they have in the config file. */
export function editKey(key, etag) {
  const settings = settingsForm(key);
  const write = writer(key, etag, settings.rebase);
  formDialog(`Edit ${key.name}`, settings.element, h("button.primary", "Save"), async () => {
    await write("PATCH", "", settings.changes());
  });
}

export function rotateKey(key, etag) {
  const write = writer(key, etag);
  const warning = h("p", "It gets a new secret, and the old one is refused at once. Its settings and spend stay.");
  formDialog(`Rotate ${key.name}?`, warning, h("button.primary", "Rotate key"), async () => {
    const made = await write("POST", "/rotate");
    return () => showSecret(made);
  });
}

export function revokeKey(key, etag) {
  const write = writer(key, etag);
  const [verb, noun, warning] = key.issuer
    ? [
        "Delete",
        "override",
        `This shuts nobody out: the person goes back to the settings of ${key.issuer}. To refuse them, edit it and choose Disabled.`,
      ]
    : ["Revoke", "key", "Its next request is refused, and it cannot be restored. What it spent stays in the ledger."];
  formDialog(`${verb} ${key.name}?`, h("p", warning), h("button.primary.danger", `${verb} ${noun}`), async () => {
    const { note } = await write("DELETE");
    return () => note && notice(note);
  });
}
