// The whole team over some days: what it spent, what the cache saved and lost, and how the upstreams fared.

import { get, glossary, usage } from "../api.js";
import { stackedBars } from "../chart.js";
import { h } from "../dom.js";
import { reasonFinding } from "../findings.js";
import { compact, DAY, duration, percent, plural, roundUsd, usd, utcDate, utcDay, whole, words } from "../format.js";
import { badge, card, empty, firstFew, heading, later, ranking, stat, tabs } from "../parts.js";
import { link } from "../route.js";
import { hitRatio, total, totalsBy } from "../sums.js";

const SPANS = { 1: "Today", 7: "7 days", 30: "30 days", 90: "90 days" };
const GROUPS = ["key", "team", "model"];
const MOST_SERIES = 6;

export function overview(settings) {
  const days = Object.hasOwn(SPANS, settings.days) ? settings.days : "30";
  const by = GROUPS.includes(settings.by) ? settings.by : "key";
  const start = (Math.floor(Date.now() / DAY) + 1 - days) * DAY;
  const dates = Array.from({ length: days }, (_, index) => new Date(start + index * DAY).toISOString().slice(0, 10));
  const span = { since: new Date(start).toISOString() };
  const choose = (change) => link("overview", { days, by, ...change });

  const daily = usage(`day,${by}`, span);
  const spend = usage("key,model", span);
  const causes = Promise.all([usage("cause", span), glossary()]);
  const events = Promise.all([get("events", span), glossary()]);
  const groupTabs = tabs(
    "Group by",
    GROUPS.map((name) => [words(name), choose({ by: name }), name === by]),
  );
  const keyLink = (key) => h("a", { href: link("sessions", { key }) }, key);

  const page = (rows) => [
    totals(rows, days),
    card(
      "Spend by day",
      "US dollars, by UTC day",
      later(daily, (all) => spendChart(all, by, dates)),
      groupTabs,
    ),
    h(
      "div.columns",
      card("Spend by key", null, spendRanking(rows, "key", keyLink)),
      card("Spend by model", null, spendRanking(rows, "model", String)),
      card("Lost to cache misses", null, later(causes, losses)),
      card("Repairs and heals", "Requests that the API would have refused", later(events, repairs)),
      card("Failovers", "By the provider that was given up", later(events, failovers)),
      card("Targets", "Now, as the worker that answered sees them", later(get("targets"), targets)),
    ),
  ];
  for (const early of [daily, causes, events]) early.catch(() => {}); // reported by their cards, if those are drawn
  return [
    heading(
      "Overview",
      days === "1" ? `${utcDate(start)}, UTC` : `${utcDay(start)} to ${utcDate(Date.now())}`,
      tabs(
        "Period",
        Object.entries(SPANS).map(([count, name]) => [name, choose({ days: count }), count === days]),
      ),
    ),
    later(spend, (rows) => (rows.length ? page(rows) : firstSteps())),
  ];
}

const firstSteps = () =>
  h(
    "div.card",
    empty(
      "No requests in this period",
      "Point a client at Seamline, and its spend and sessions appear here.",
      h("code.block", `ANTHROPIC_BASE_URL=${new URL("..", location).href.slice(0, -1)} claude`),
      ["To look around with a simulated team, run ", h("code", "seamline demo --console"), "."],
    ),
  );

function totals(rows, days) {
  const [cost, lost] = [total(rows, "costUsd"), total(rows, "lostUsd")];
  return h(
    "dl.stats",
    stat("Spend", usd(cost), days === "1" ? "So far today" : `${usd(cost / days)} a day`),
    stat("Requests", whole(total(rows, "requests")), `${whole(total(rows, "errors"))} failed`),
    stat("Cache hit ratio", percent(hitRatio(rows)), `${compact(total(rows, "cacheReadTokens"))} tokens read`),
    stat(
      "Lost to cache misses",
      usd(lost),
      `${percent(lost / cost || 0)} of spend, in ${plural(total(rows, "misses"), "turn")}`,
    ),
  );
}

function spendChart(rows, by, dates) {
  const names = totalsBy(rows, by, "costUsd").flatMap(([name, cost]) => (cost ? [name] : []));
  if (!names.length) return nothingSpent();
  const named = names.slice(0, MOST_SERIES);
  const groups = Map.groupBy(rows, (row) => named.indexOf(row[by] ?? null));
  function series(name, tone, group) {
    const costs = new Map(totalsBy(group, "day", "costUsd"));
    return { name, tone, values: dates.map((date) => costs.get(date) ?? 0) };
  }
  const rest = names.length > named.length ? [series("All others", "others", groups.get(-1))] : [];
  return stackedBars({
    label: `Spend by day and ${by}`,
    series: [...named.map((name, index) => series(name || `No ${by}`, `series-${index}`, groups.get(index))), ...rest],
    height: 190,
    format: usd,
    axisFormat: roundUsd,
    barLabel: (bar) => utcDay(dates[bar]),
    title: (bar) => utcDate(dates[bar]),
  });
}

function spendRanking(rows, by, label) {
  const spent = totalsBy(rows, by, "costUsd").filter(([, value]) => value);
  const items = spent.map(([name, value]) => ({ label: name ? label(name) : `No ${by}`, value }));
  return items.length ? ranking(items, usd) : nothingSpent();
}

const nothingSpent = () => empty("Nothing was spent", "No request in this period was billed.");

function losses([rows, sentences]) {
  const items = totalsBy(
    rows.filter((row) => row.cause),
    "cause",
    "lostUsd",
  ).map(([cause, value]) => ({
    label: h("span", { title: sentences.misses[cause]?.what }, words(cause)),
    value,
  }));
  return items.length ? ranking(items, usd, "miss") : empty("No misses", "Every turn read what the one before cached.");
}

function repairs([events, sentences]) {
  const codes = [
    ...events.repairs.map(({ rule, applied, count }) => [applied ? rule : `observed:${rule}`, count]),
    ...events.heals.flatMap(({ cause, outcome, count }) => (outcome === "healed" ? [[`healed-${cause}`, count]] : [])),
  ];
  const items = codes.map(([code, value]) => {
    const { title, what } = reasonFinding(code, sentences);
    return { label: h("span", { title: what }, title), value };
  });
  return items.length ? ranking(items, whole, "repair") : empty("No repairs", "Every transcript was sound.");
}

function failovers([events]) {
  const items = events.failovers.map(({ provider, cause, count }) => ({
    label: `${provider}: ${cause}`,
    value: count,
  }));
  return items.length ? ranking(items, whole, "failover") : empty("No failovers", "No request needed a second target.");
}

function targets({ targets: all }) {
  if (!all.length) return empty("No combos", "Name several targets in a combo, and one stands in when another fails.");
  const line = ({ name, combos, coolingSeconds }) =>
    h(
      "li",
      h("span.name", name),
      coolingSeconds > 0 ? badge("warn", `Cooling, ${duration(coolingSeconds * 1000)}`) : badge("good", "Ready"),
      h("small", `In ${combos.length > 3 ? plural(combos.length, "combo") : combos.join(", ")}`),
    );
  return firstFew(
    h("ul.ranking"),
    all.toSorted((a, b) => b.coolingSeconds - a.coolingSeconds),
    line,
    6,
  );
}
