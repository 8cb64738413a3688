// A calendar month's spend, to read or to download. It opens on last month, by team.

import { call, usage } from "../api.js";
import { h } from "../dom.js";
import { compact, percent, usd, utcMonth, whole, words } from "../format.js";
import { alertLine, attempt, card, empty, heading, later, meter, select, table, tabs } from "../parts.js";
import { go, link } from "../route.js";
import { hitRatio, total } from "../sums.js";

const GROUPS = ["team", "key", "model", "provider"];
const SUMMED = ["requests", "inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens", "costUsd", "lostUsd"];
const MONTHS_OFFERED = 24;

function shift(month, count) {
  const date = new Date(month);
  date.setUTCMonth(date.getUTCMonth() + count);
  return date.toISOString().slice(0, 7);
}

export function report(settings) {
  const thisMonth = new Date().toISOString().slice(0, 7);
  const month = /^2\d{3}-(0[1-9]|1[0-2])$/.test(settings.month) ? settings.month : shift(thisMonth, -1);
  const by = GROUPS.includes(settings.by) ? settings.by : "team";
  const span = { since: `${month}-01T00:00:00Z`, until: `${shift(month, 1)}-01T00:00:00Z` };
  const months = new Set([...Array.from({ length: MONTHS_OFFERED }, (_, back) => shift(thisMonth, -back)), month]);
  const alert = alertLine();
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
      later(usage(by, span), (rows) =>
        rows.length ? spendTable(rows, by) : empty("No requests in this month", "Choose another above."),
      ),
      tabs(
        "Group by",
        GROUPS.map((name) => [words(name), link("report", { month, by: name }), name === by]),
      ),
    ),
  ];
}

function spendTable(rows, by) {
  const sums = { [by]: "Total", ...Object.fromEntries(SUMMED.map((field) => [field, total(rows, field)])) };
  const columns = [
    [words(by), (row) => h("span.name", row[by] || `No ${by}`)],
    ["Share", (row) => row !== sums && meter(row.costUsd / sums.costUsd || 0), ".budget.wide"],
    ["Requests", (row) => whole(row.requests), ".number"],
    ["Input tokens", (row) => compact(row.inputTokens + row.cacheReadTokens + row.cacheWriteTokens), ".number.wide"],
    ["Output tokens", (row) => compact(row.outputTokens), ".number.wide"],
    ["Hit ratio", (row) => percent(hitRatio([row])), ".number.wide"],
    ["Lost to misses", (row) => usd(row.lostUsd), ".number.wide"],
    ["Cost", (row) => h("b", usd(row.costUsd)), ".number"],
  ];
  return table(
    columns,
    rows.toSorted((a, b) => b.costUsd - a.costUsd),
    sums,
  );
}

/** Fetched and then saved, because a plain link could carry the token only in its query string. */
async function download(by, span, month) {
  const response = await call("GET", "usage", { query: { by, ...span, format: "csv" } });
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: `seamline-${month}-by-${by}.csv` }).click();
  URL.revokeObjectURL(href);
}
