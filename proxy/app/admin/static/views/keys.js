// Client keys: what each has spent of its budget, and what else limits it.

import { get, mayWrite, usage } from "../api.js";
import { h } from "../dom.js";
import { DAY, usd } from "../format.js";
import { badge, empty, heading, later, table } from "../parts.js";
import { link } from "../route.js";
import { total } from "../sums.js";
import { budgetTone, expiry, inForce, otherLimits, spending } from "./budget.js";
import { createKey, editKey, revokeKey, rotateKey } from "./key-dialogs.js";
import { sessionsBehind } from "./sessions.js";

export function keys() {
  return [
    heading(
      "Keys",
      "Who may call, and how much they may spend.",
      mayWrite() && h("button.primary", { onclick: createKey }, "New key"),
    ),
    h(
      "div.card.flush",
      later(load(), (listing) => (listing.keys.length ? table(columns(listing), listing.keys) : noKeys())),
    ),
  ];
}

async function load() {
  const listing = await get("keys", { etags: true });
  if (!listing.keys.some((key) => inForce(key).ownCredential)) return { ...listing, days: [] };
  const since = new Date(Date.now() - 31 * DAY).toISOString().slice(0, 10);
  return { ...listing, days: await usage("key,day", { since }).catch(() => []) }; // keys outlast the ledger
}

const noKeys = () =>
  empty(
    "No keys yet",
    "Give each person or job a key to see their spend and cap it. Once one exists, every caller needs one.",
  );

function periodStart({ resetsAt, budgetPeriod }) {
  const start = new Date(resetsAt);
  if (budgetPeriod === "week" || budgetPeriod === "day")
    start.setUTCDate(start.getUTCDate() - (budgetPeriod === "week" ? 7 : 1));
  else start.setUTCMonth(start.getUTCMonth() - 1);
  return start.toISOString();
}

function status(key) {
  if (key.disabled) return badge("plain", "Disabled");
  if (expiry(key) <= Date.now()) return badge("plain", "Expired");
  const tone = budgetTone(key);
  if (tone === "error" && key.ownCredential) return badge("warn", "Own credential only");
  return badge(tone, { good: "Active", warn: "Nearly spent", error: "Budget spent" }[tone]);
}

function columns({ etags, days }) {
  const daysOf = Map.groupBy(days, (row) => row.key);
  function name(key) {
    const href = link("sessions", { key: key.name });
    return [h("a.name", { href }, key.name), h("small.name", key.team), key.issuer && h("small", "Override")];
  }
  function spend(key) {
    const firstDay = periodStart(key).slice(0, 10);
    const own = total(daysOf.get(key.name)?.filter(({ day }) => day >= firstDay) ?? [], "ownCostUsd");
    const href = sessionsBehind({ key: key.name, since: periodStart(key) });
    return [spending(key, href), own > 0 && h("small", `Besides ${usd(own)} on their own credential`)];
  }
  function actions(key) {
    const button = (selector, label, open) =>
      h(selector, { "aria-label": `${label} ${key.name}`, onclick: () => open(key, etags[key.name]) }, label);
    return [
      button("button.quiet", "Edit", editKey),
      !key.issuer && button("button.quiet", "Rotate", rotateKey),
      button("button.quiet.danger", key.issuer ? "Delete" : "Revoke", revokeKey),
    ];
  }
  return [
    ["Key", (key) => name(inForce(key))],
    ["Spend", (key) => spend(inForce(key)), ".budget.whole"],
    ["Status", (key) => status(inForce(key))],
    ["Other limits", (key) => h("small", otherLimits(inForce(key)).join(" · ") || "None")],
    mayWrite() && ["Actions", actions, ".number.whole"],
  ].filter(Boolean);
}
