// Client keys: what each has spent of its budget, and what else limits it.

import { get, mayWrite, usage } from "../api.js";
import { h } from "../dom.js";
import { usd } from "../format.js";
import { badge, card, empty, heading, later, table } from "../parts.js";
import { link } from "../route.js";
import { budgetTone, expiry, inForce, otherLimits, periodStart, spending } from "./budget.js";
import { createKey, editKey, revokeKey, rotateKey } from "./key-dialogs.js";

export function keys() {
  return [
    heading(
      "Keys",
      "Who may call, and how much they may spend.",
      mayWrite() && h("button.primary", { onclick: createKey }, "New key"),
    ),
    later(load(), (listing) => [
      listing.teams.length > 0 && card("Teams' budgets", "Each is shared by the team's keys", teamBudgets(listing)),
      h("div.card.flush", listing.keys.length ? table(columns(listing), listing.keys) : noKeys()),
    ]),
  ];
}

/** `usageOf` gives a key's row of usage for its budget's period, unless the ledger is down. */
async function load() {
  const { keys: all, etags, teams = [] } = await get("keys", { etags: true });
  const startOf = (key) => periodStart(inForce(key));
  const starts = new Set(all.filter((key) => key.spentUsd != null).map(startOf));
  const used = new Map();
  async function learn(since) {
    const rows = await usage("key", { since }).catch(() => []);
    used.set(since, new Map(rows.map((row) => [row.key, row])));
  }
  await Promise.all([...starts].map(learn));
  return { keys: all, etags, teams, usageOf: (key) => used.get(startOf(key))?.get(key.name) };
}

const noKeys = () => empty("No keys yet", "Give each person or job a key, to see their spend and cap it.");

function teamBudgets({ teams }) {
  const one = (team) => h("div", h("span.name", team.name), spending(team, { team: team.name }));
  return h("div.teams", teams.map(one));
}

function status(key, team = {}) {
  if (key.disabled) return badge("plain", "Disabled");
  if (expiry(key) <= Date.now()) return badge("plain", "Expired");
  const [tone, isTeamSpent] = [budgetTone(key), budgetTone(team) === "error"];
  if (key.ownCredential && (tone === "error" || isTeamSpent)) return badge("warn", "Own credential only");
  if (isTeamSpent) return badge("error", "Team's budget spent");
  return badge(tone, { good: "Active", warn: "Nearly spent", error: "Budget spent" }[tone]);
}

function columns({ etags, teams, usageOf }) {
  const teamOf = (key) => teams.find((team) => team.name === key.team);
  function name(key) {
    const href = link("sessions", { key: key.name });
    return [h("a.name", { href }, key.name), h("small.name", key.team), key.issuer && h("small", "Override")];
  }
  function spend(key) {
    const { ownCostUsd, unpricedUsd } = usageOf(key) ?? {};
    return [
      spending(key, { key: key.name }),
      ownCostUsd > 0 && h("small", `Besides ${usd(ownCostUsd)} on their own credential`),
      unpricedUsd > 0 && !key.ownCredential && h("small", `About ${usd(unpricedUsd)} of it has no price`),
    ];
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
    ["Status", (key) => status(inForce(key), teamOf(inForce(key)))],
    ["Other limits", (key) => h("small", otherLimits(inForce(key)).join(" · ") || "None")],
    mayWrite() && ["Actions", actions, ".number.whole"],
  ].filter(Boolean);
}
