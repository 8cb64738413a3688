// A key's budget and other limits, in words.

import { h } from "../dom.js";
import { usd, utcDate, utcDay, whole } from "../format.js";
import { card, meter } from "../parts.js";
import { sessionsBehind } from "./sessions.js";

const NEARLY_SPENT = 0.9; // as in the alert

/** An override states only some settings, and has the rest from its issuer. */
export const inForce = (key) => ({ ...key.inherited, ...key, disabled: key.disabled || key.inherited?.disabled });

const shareSpent = ({ spentUsd, budgetUsd }) => (budgetUsd > 0 ? spentUsd / budgetUsd : 1);

export function budgetTone(budget) {
  if (budget.budgetUsd == null || budget.spentUsd == null) return "good";
  return shareSpent(budget) >= 1 ? "error" : shareSpent(budget) >= NEARLY_SPENT ? "warn" : "good";
}

/** A date means its start, and a time with no zone is UTC. */
export const expiry = ({ expires }) =>
  Date.parse(/:\d\d(\.\d+)?$/.test(expires) && !/[+-]\d\d:\d\d$/.test(expires) ? `${expires}Z` : expires);

export function periodStart({ resetsAt, budgetPeriod }) {
  const start = new Date(resetsAt);
  if (budgetPeriod === "week" || budgetPeriod === "day")
    start.setUTCDate(start.getUTCDate() - (budgetPeriod === "week" ? 7 : 1));
  else start.setUTCMonth(start.getUTCMonth() - 1);
  return start.toISOString();
}

/** With `filters`, the amount leads to the sessions that they choose in the budget's period. */
export function spending(budget, filters) {
  const { spentUsd, budgetUsd, budgetPeriod = "month", resetsAt } = budget;
  if (spentUsd == null) return h("small", "Unknown while the ledger is down");
  const href = filters && sessionsBehind({ ...filters, since: periodStart(budget) });
  const amount = h("b", href ? h("a", { href }, usd(spentUsd)) : usd(spentUsd));
  if (budgetUsd == null) return [amount, h("small", `This ${budgetPeriod}, with no budget`)];
  return [
    amount,
    ` of ${usd(budgetUsd)}`,
    meter(shareSpent(budget), budgetTone(budget)),
    h("small", `This ${budgetPeriod}`, resetsAt && `, until ${utcDay(resetsAt)}`),
  ];
}

export const otherLimits = (key) =>
  [
    key.sessionBudgetUsd != null && `${usd(key.sessionBudgetUsd)} a session`,
    key.requestsPerMinute && `${whole(key.requestsPerMinute)} requests a minute`,
    key.tokensPerMinute && `${whole(key.tokensPerMinute)} tokens a minute`,
    key.maxStreams && `${whole(key.maxStreams)} at once`,
    key.models && (key.models.join(", ") || "No models"),
    key.providers && `Only ${key.providers.join(", ")}`,
    key.paths?.length && `Also ${key.paths.join(", ")}`,
    key.priority === "low" && "Low priority",
    key.keepWarm && `Keep warm: ${key.keepWarm}`,
    key.addMarkers && `Add markers: ${key.addMarkers}`,
    key.toolSearch === false && "No tool search added",
    key.ownCredential && "Own credential",
    key.expires && `Expires ${utcDate(expiry(key))}`,
  ].filter(Boolean);

/** What a developer may still spend. */
export function ownBudgets(found) {
  const key = inForce(found);
  const note = key.ownCredential && "Calls on your own credential do not count";
  return h(
    "div.columns",
    card("Your budget", note, h("div.large", spending(key, {}))),
    key.teamBudget && card("Your team's budget", key.team, h("div.large", spending(key.teamBudget))),
    otherLimits(key).length > 0 && card("Your other limits", null, h("p", otherLimits(key).join(" · "))),
  );
}
