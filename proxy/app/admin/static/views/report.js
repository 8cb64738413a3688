// A calendar month's spend, to read or to download. It opens on last month, by team.

import { call, isDeveloper, reportPath, usage } from "../api.js";
import { h } from "../dom.js";
import { compact, percent, usd, utcMonth, whole, words } from "../format.js";
import { alertLine, attempt, card, empty, heading, later, select, table, tabs } from "../parts.js";
import { go, link, rewrite } from "../route.js";
import { companyCost, hitRatio, total } from "../sums.js";
import { sessionsBehind } from "./sessions.js";
import { TOKENS } from "./turn.js";

const MONTHS_OFFERED = 24;

function shift(month, count) {
  const date = new Date(month);
  date.setUTCMonth(date.getUTCMonth() + count);
  return date.toISOString().slice(0, 7);
}

export function monthlyReport(settings) {
  const groups = isDeveloper() ? ["model", "provider"] : ["team", "key", "model", "provider"];
  const thisMonth = new Date().toISOString().slice(0, 7);
  const month = /^2\d{3}-(0[1-9]|1[0-2])$/.test(settings.month) ? settings.month : shift(thisMonth, -1);
  const by = groups.includes(settings.by) ? settings.by : groups[0];
  rewrite("report", { month, by }); // so that a copied link shows the same month next month
  const span = { since: `${month}-01T00:00:00Z`, until: `${shift(month, 1)}-01T00:00:00Z` };
  const months = new Set([...Array.from({ length: MONTHS_OFFERED }, (_, back) => shift(thisMonth, -back)), month]);
  const alert = alertLine();
  const present =
    month !== thisMonth && h("a", { href: link("report", { month: thisMonth, by }) }, `${utcMonth(thisMonth)} so far`);
  return [
    heading(
      "Report",
      "A calendar month in UTC, at the prices in force when each request ran.",
      select(
        "month",
        [...months].map((one) => [one, utcMonth(one)]),
        month,
        {
          "aria-label": "Month",
          onchange: (event) => go("report", { month: event.target.value, by }),
        },
      ),
      h("button.primary", { onclick: attempt(alert, () => download(by, span, month)) }, "Download CSV"),
    ),
    alert,
    card(
      `${utcMonth(month)} by ${by}`,
      month === thisMonth && "So far",
      later(usage(by, { ...span, estimates: true }), (rows) =>
        rows.length ? spendTable(rows, by, span) : empty(`No requests in ${utcMonth(month)}`, present),
      ),
      tabs(
        "Group by",
        groups.map((name) => [words(name), link("report", { month, by: name }), name === by]),
      ),
    ),
  ];
}

function spendTable(rows, by, span) {
  const sums = Object.fromEntries(Object.keys(rows[0]).map((field) => [field, total(rows, field)]));
  const name = (row) =>
    row === sums
      ? "Total"
      : h("a.name", { href: sessionsBehind({ [by]: row[by] ?? "", ...span }) }, row[by] || `No ${by}`);
  const money = (title, field) => [title, (row) => usd(row[field]), ".number"];
  const columns = [
    [words(by), name],
    ["Company's cost", (row) => h("b", usd(companyCost(row))), ".number"],
    sums.ownCostUsd > 0 && money("On own credentials", "ownCostUsd"),
    sums.estimatedUsd > 0 && money("Estimated", "estimatedUsd"),
    sums.unpricedUsd > 0 && money("Unpriced", "unpricedUsd"),
    money("Lost to misses", "lostUsd"),
    ["Requests", (row) => whole(row.requests), ".number"],
    ...TOKENS.map(({ name, field }) => [name, (row) => compact(row[field]), ".number"]),
    ["Hit ratio", (row) => percent(hitRatio([row])), ".number"],
  ].filter(Boolean);
  const notes = [
    sums.ownCostUsd > 0 && "People paid for their own credentials. The CSV's costUsd is both costs together.",
    sums.estimatedUsd > 0 && "Estimated is the part of the cost for which tokens or a price had to be guessed.",
    sums.unpricedUsd > 0 && "Unpriced is a guess for models with no price, and is in no other figure.",
  ].filter(Boolean);
  const sorted = rows.toSorted((a, b) => companyCost(b) - companyCost(a));
  return [table(columns, sorted, sums), notes.length > 0 && h("p.note.below", notes.join(" "))];
}

/** Fetched and then saved, because a plain link could carry the token only in its query string. */
async function download(by, span, month) {
  const { blob } = await call("GET", reportPath("usage"), { query: { by, ...span, estimates: true, format: "excel" } });
  const href = URL.createObjectURL(blob);
  h("a", { href, download: `seamline-${month}-by-${by}.csv` }).click();
  URL.revokeObjectURL(href);
}
