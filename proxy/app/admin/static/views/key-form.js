// A key's settings as a form. What is typed is read strictly, since a guess at `12,50` or `1k` would be saved as money.

import { fill, h } from "../dom.js";
import { field, select } from "../parts.js";

const [MOST_DOLLARS, LONGEST_NAME] = [1e9, 200];

/** What is wrong with one field. */
export class Mistake extends Error {
  constructor(name, message) {
    super(message);
    this.field = name;
  }
}

function dollars(text, name) {
  if (!/^\$?(\d+\.?\d*|\.\d+)$/.test(text)) throw new Mistake(name, "Use digits and a point, such as 12.50 or 1000.");
  const amount = Number(text.replace("$", ""));
  // In much of the world, a point before three digits marks thousands.
  if (/^\$?[1-9]\d{0,2}\.\d{3}$/.test(text))
    throw new Mistake(name, `Write ${Math.round(amount * 1000)} or ${amount.toFixed(2)}, whichever you mean.`);
  if (amount > MOST_DOLLARS) throw new Mistake(name, "The most is $1,000,000,000. Leave it blank for no limit.");
  return amount;
}

function count(text, name) {
  if (!/^\d+$/.test(text) || !Number(text)) throw new Mistake(name, "Use only digits, from 1 up, such as 100000.");
  if (!Number.isSafeInteger(Number(text))) throw new Mistake(name, "That is too large. Leave it blank for no limit.");
  return Number(text);
}

function list(text, name) {
  const items = text.split(/[\s,]+/).filter(Boolean);
  if (!items.length) throw new Mistake(name, "Name at least one, or leave it blank.");
  return items;
}

const DOLLARS = { parse: dollars, inputmode: "decimal", blank: "No limit" };
const COUNT = { parse: count, inputmode: "numeric", blank: "No limit" };
const LEVER = { options: { "": "As in [cache]", on: "On", observe: "Observe", off: "Off" } };
const SETTINGS = {
  team: { label: "Team", blank: "None" },
  expires: { label: "Expires", type: "date" },
  budgetUsd: { label: "Budget ($)", ...DOLLARS },
  budgetPeriod: { label: "Budget period", options: { month: "Each month", week: "Each week", day: "Each day" } },
  sessionBudgetUsd: { label: "Session budget ($)", ...DOLLARS },
  maxStreams: { label: "Requests at once", ...COUNT },
  requestsPerMinute: { label: "Requests a minute", ...COUNT },
  tokensPerMinute: { label: "Tokens a minute", ...COUNT },
  models: { label: "Models", parse: list, blank: "All", hint: "Such as claude-sonnet-*, claude-haiku-*" },
  providers: { label: "Providers", parse: list, blank: "All" },
  priority: { label: "Priority", options: { normal: "Normal", low: "Low: waits for others" } },
  paths: { label: "Further paths", parse: list, blank: "None" },
  keepWarm: { label: "Keep caches warm", ...LEVER },
  addMarkers: { label: "Add cache markers", ...LEVER },
  toolSearch: { label: "Add tool search when there are many tools", type: "checkbox", usual: true },
  ownCredential: { label: "Brings their own subscription or API key", type: "checkbox" },
  disabled: { label: "Disabled: refuse every request", type: "checkbox" },
};

const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? ""));

function control(name, { label, options, type, inputmode, blank, hint }, { inherited }) {
  if (type === "checkbox") return h("label.check", h("input", { name, type }), label);
  if (options)
    return field(label, select(name, Object.entries(inherited ? { ...options, "": "As the issuer" } : options)));
  const placeholder = asText(inherited?.[name]) || blank;
  return field(label, h("input", { name, type, inputmode, placeholder, autocomplete: "off" }), hint);
}

const rawValue = (input) => (input.type === "checkbox" ? input.checked : input.value.trim());

function put(input, key) {
  const { type, usual = false } = SETTINGS[input.name];
  if (type === "checkbox") input.checked = key[input.name] ?? key.inherited?.[input.name] ?? usual;
  else input.value = asText(key[input.name]).slice(0, type === "date" ? 10 : undefined);
  if (input.selectedIndex < 0) input.selectedIndex = 0;
}

/** Gives the `element`, the `changes()` that were typed, and `rebase(key)` for a key that has changed meanwhile. */
export function settingsForm(key) {
  const element = h(
    "div.fields",
    Object.entries(SETTINGS).map(([name, setting]) => control(name, setting, key)),
  );
  const inputs = [...element.querySelectorAll("[name]")];
  const before = new Map();
  const isTouched = (input) => before.has(input) && (rawValue(input) !== before.get(input) || input.validity.badInput);
  function rebase(present) {
    for (const input of inputs.filter((one) => !isTouched(one))) {
      put(input, present);
      before.set(input, rawValue(input));
    }
    // A typed field stays, and is sent whatever it held before.
    for (const input of inputs.filter(isTouched)) before.set(input, undefined);
  }
  /** A blank is `null`, which clears a setting. */
  function read(input) {
    const [{ name }, raw] = [input, rawValue(input)];
    if (input.validity.badInput) throw new Mistake(name, "Give a whole date, or none.");
    return [name, raw === "" ? null : (SETTINGS[name].parse?.(raw, name) ?? raw)];
  }
  rebase(key);
  return { element, rebase, changes: () => Object.fromEntries(inputs.filter(isTouched).map(read)) };
}

/** Each setting that differs, with what it is now. */
export const differences = (was, now) =>
  Object.entries(SETTINGS)
    .filter(([name]) => asText(was[name]) !== asText(now[name]))
    .map(
      ([name, { label, blank = "None" }]) =>
        `${label.split(":")[0]} is now ${asText(now[name]) || blank.toLowerCase()}`,
    );

export function readName(text) {
  const name = text.trim();
  if (!name) throw new Mistake("name", "Give the key a name, such as ci.");
  if (/^\.\.?$/.test(name)) throw new Mistake("name", "A name cannot be . or .., since it is part of a URL.");
  if ([...name].length > LONGEST_NAME) throw new Mistake("name", `A name has at most ${LONGEST_NAME} characters.`);
  return name;
}

/** The server's errors begin with a field, or with its path in the config. Returns whether the form has that field. */
export function showAtField(form, error) {
  const [, named, rest] = error.message.match(/^(?:keys\..*?\.)?(\w+): (.*)/s) ?? [];
  const name = error.field ?? (named === "NAME" ? "name" : named?.replace(/_(.)/g, (_, letter) => letter.toUpperCase()));
  const input = [...form.querySelectorAll("[name]")].find((one) => one.name === name);
  if (!input) return false;
  const text = error.field ? error.message : rest.charAt(0).toUpperCase() + rest.slice(1);
  input.closest("label").append(fill(h("small.alert.mistake", { id: "mistake", role: "alert" }), text));
  input.ariaInvalid = "true";
  input.setAttribute("aria-describedby", "mistake");
  input.focus();
  return true;
}

export function clearMistakes(form) {
  form.querySelector(".mistake")?.remove();
  for (const input of form.querySelectorAll("[aria-invalid]")) {
    input.ariaInvalid = null;
    input.removeAttribute("aria-describedby");
  }
}
