// Client keys: what each has spent of its budget, and what else limits it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { compact, usd, utcDate, utcDay } from "../format.js";
import { badge, empty, heading, later, meter, table } from "../parts.js";
import { link } from "../route.js";
import { createKey, editKey, revokeKey } from "./key-dialogs.js";

const NEARLY_SPENT = 0.9; // as in the alert

export function keys() {
  const listing = get("keys");
  const onclick = () =>
    listing.then(
      (known) => createKey(known.keys),
      () => createKey([]),
    );
  return [
    heading("Keys", "Who may call, and how much they may spend.", h("button.primary", { onclick }, "New key")),
    h(
      "div.card.flush.listing",
      later(listing, (known) => (known.keys.length ? table(COLUMNS, known.keys) : noKeys())),
    ),
  ];
}

const noKeys = () =>
  empty(
    "No keys yet",
    "Give each person or job a key to see their spend and cap it. Once one exists, every caller needs one.",
  );

const shareSpent = ({ spentUsd, budgetUsd }) => (budgetUsd > 0 ? spentUsd / budgetUsd : 1);
// A date means its start, and a time with no zone is UTC.
const expiry = ({ expires }) =>
  Date.parse(/:\d\d(\.\d+)?$/.test(expires) && !/[+-]\d\d:\d\d$/.test(expires) ? `${expires}Z` : expires);
const hasExpired = (key) => expiry(key) <= Date.now();
const tone = (share) => (share >= 1 ? "error" : share >= NEARLY_SPENT ? "warn" : "good");

function spend(key) {
  const { spentUsd, budgetUsd, budgetPeriod, resetsAt } = key;
  if (spentUsd == null) return h("small", "Unknown while the ledger is down");
  if (budgetUsd == null) return [h("b", usd(spentUsd)), h("small", `This ${budgetPeriod}, with no budget`)];
  return [
    h("b", usd(spentUsd)),
    ` of ${usd(budgetUsd)}`,
    meter(shareSpent(key), tone(shareSpent(key))),
    h("small", `This ${budgetPeriod}`, resetsAt && `, until ${utcDay(resetsAt)}`),
  ];
}

function status(key) {
  if (hasExpired(key)) return badge("plain", "Expired");
  const level = key.budgetUsd == null ? "good" : tone(shareSpent(key));
  return badge(level, { good: "Active", warn: "Nearly spent", error: "Budget spent" }[level]);
}

const limits = (key) =>
  [
    key.sessionBudgetUsd != null && `${usd(key.sessionBudgetUsd)} a session`,
    key.requestsPerMinute && `${compact(key.requestsPerMinute)} requests a minute`,
    key.tokensPerMinute && `${compact(key.tokensPerMinute)} tokens a minute`,
    key.maxStreams && `${key.maxStreams} at once`,
    key.models?.join(", "),
    key.providers && `Only ${key.providers.join(", ")}`,
    key.ownCredential && "Own credential",
    key.expires && `Expires ${utcDate(expiry(key))}`,
  ].filter(Boolean);

const actions = (key) => [
  h("button.quiet", { "aria-label": `Edit ${key.name}`, onclick: () => editKey(key) }, "Edit"),
  h("button.quiet.danger", { "aria-label": `Revoke ${key.name}`, onclick: () => revokeKey(key) }, "Revoke"),
];

const COLUMNS = [
  ["Key", ({ name, team }) => [h("a.name", { href: link("sessions", { key: name }) }, name), h("small.name", team)]],
  ["Spend", spend, ".budget"],
  ["Status", status],
  ["Other limits", (key) => h("small", limits(key).join(" · ") || "None"), ".wide"],
  ["Actions", actions, ".number"],
];
