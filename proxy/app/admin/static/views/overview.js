// The whole team, or one developer, over some days: what was spent, and what the cache saved and lost.

import { get, glossary, isDeveloper, mayWrite, me, report, usage } from "../api.js";
import { stackedBars } from "../chart.js";
import { h } from "../dom.js";
import { nothingCached } from "../findings.js";
import { compact, DAY, percent, plural, roundUsd, usd, utcDate, utcDates, utcDay, whole, words } from "../format.js";
import { card, empty, heading, later, ranking, stat, tabs } from "../parts.js";
import { baseUrl, link } from "../route.js";
import { cachesNothing, companyCost, hitRatio, total, totalsBy } from "../sums.js";
import { ownBudgets } from "./budget.js";
import { savings } from "./savings.js";
import { sessionsBehind } from "./sessions.js";
import { explanation } from "./turn.js";
import { upstreamCards } from "./upstreams.js";

const SPANS = { 1: "Today", 7: "7 days", 30: "30 days", 90: "90 days" };
const MOST_SERIES = 6;
const GOLDEN_ANGLE = 137.5;

export function overview(settings) {
  const groups = isDeveloper() ? ["model", "provider"] : ["key", "team", "model"];
  const days = Object.hasOwn(SPANS, settings.days) ? settings.days : "30";
  const by = groups.includes(settings.by) ? settings.by : groups[0];
  const misses = settings.misses === "where" ? "where" : "cause";
  const start = (Math.floor(Date.now() / DAY) + 1 - days) * DAY;
  const dates = Array.from({ length: days }, (_, index) => new Date(start + index * DAY).toISOString().slice(0, 10));
  const span = { since: new Date(start).toISOString() };
  const behind = (filters, ...label) => h("a", { href: sessionsBehind({ ...filters, ...span }) }, label);
  function choice(label, name, options) {
    const chosen = { days, by, misses };
    const href = (value) => link("overview", { ...chosen, [name]: value });
    return tabs(
      label,
      options.map(([value, text]) => [text, href(value), value === chosen[name]]),
    );
  }
  const spendBy = (rows, name) => card(`Spend by ${name}`, null, spendRanking(rows, name, behind));

  const page = ([rows, everyDay]) => [
    totals(rows, dates, everyDay[0].day, behind),
    later(report("savings", { by: "lever,key", ...span }), (account) => savings(account, behind)),
    card(
      "Spend by day",
      "US dollars, by UTC day",
      later(Promise.all([usage(`day,${by}`, span), usage(by)]), (found) => spendChart(...found, by, dates, leading(rows))),
      choice(
        "Group by",
        "by",
        groups.map((name) => [name, words(name)]),
      ),
    ),
    h(
      "div.columns",
      (isDeveloper() ? [by] : [by === "team" ? "team" : "key", "model"]).map((name) => spendBy(rows, name)),
      card(
        "Lost to cache misses",
        null,
        later(Promise.all([usage(misses, span), glossary()]), (found) => losses(...found, misses, rows, behind)),
        choice("Group misses by", "misses", [
          ["cause", "Cause"],
          ["where", "Place"],
        ]),
      ),
      !isDeveloper() && upstreamCards(span, behind),
    ),
  ];
  return [
    heading(
      "Overview",
      `${utcDates(start, Date.now())}, UTC`,
      choice("Period", "days", Object.entries(SPANS)),
    ),
    isDeveloper() && later(get("me"), ownBudgets),
    later(Promise.all([usage("key,team,provider,model", span), usage("day")]), (found) =>
      found[0].length && found[1].length ? page(found) : later(get("me"), firstSteps),
    ),
  ];
}

function firstSteps({ needsKey, issuers = [] }) {
  const wantsKey = needsKey || isDeveloper();
  const source = mayWrite() ? ["Make one under ", h("a", { href: link("keys") }, "Keys")] : "An admin makes them";
  const signIn = issuers.length > 0 && `, or use a token from ${issuers.join(" or ")}`;
  return h(
    "div.card",
    empty(
      "No requests in this period",
      needsKey && ["Every caller needs a key. ", source, signIn, ". "],
      "Point a client at Seamline, and its spend and sessions appear here.",
      h("code.block", `ANTHROPIC_BASE_URL=${baseUrl()} ${wantsKey ? "ANTHROPIC_AUTH_TOKEN=YOUR_KEY " : ""}claude`),
      mayWrite() && ["To look around with a simulated team, run ", h("code", "seamline demo --console"), "."],
    ),
  );
}

/** The company's cost leads, unless it paid nothing. That is so with no config, where all bring their own credential. */
const leading = (rows) =>
  total(rows, "ownCostUsd") > 0 && !total(rows, companyCost)
    ? { label: "Cost on own credentials", cost: "ownCostUsd", besides: () => 0 }
    : { label: "Company's cost", cost: companyCost, besides: "ownCostUsd" };

const besidesNote = (amount) => amount > 0 && `Besides ${usd(amount)} on own credentials`;

function totals(rows, dates, firstDay, behind) {
  const lead = leading(rows);
  const sum = (figure) => total(rows, figure);
  const [cost, lost] = [sum(lead.cost), sum("lostUsd")];
  const days = dates.filter((date) => date >= firstDay).length;
  const pace =
    days > 1 ? `${usd(cost / days)} a day${days < dates.length ? `, over ${days} days` : ""}` : "So far today";
  const apart = [
    h("div", besidesNote(sum(lead.besides))),
    sum("unpricedUsd") > 0 && h("div", `About ${usd(sum("unpricedUsd"))} more has no price`),
  ];
  const failed = sum("errors") ? behind({ failed: true }, `${whole(sum("errors"))} failed`) : "None failed";
  return h(
    "dl.stats",
    stat(lead.label, behind({}, usd(cost)), [pace, apart]),
    stat("Requests", behind({}, whole(sum("requests"))), failed),
    stat("Cache hit ratio", behind({}, percent(hitRatio(rows))), `${compact(sum("cacheReadTokens"))} tokens read`),
    stat(
      "Lost to cache misses",
      behind({ missed: true }, usd(lost)),
      `${percent(lost / sum("costUsd") || 0)} of all spend, in ${plural(sum("misses"), "turn")}`,
    ),
  );
}

/** A name's colour follows its rank over all time, so that it is the same in every period. */
function spendChart(rows, allTime, by, dates, { cost, besides }) {
  const names = totalsBy(rows, by, cost).flatMap(([name, amount]) => (amount ? [name] : []));
  const named = names.slice(0, MOST_SERIES);
  const ranks = totalsBy(allTime, by, "costUsd").map(([name]) => name);
  function series(name, look, group, figure = cost) {
    const costs = new Map(totalsBy(group, "day", figure));
    return { name, ...look, values: dates.map((date) => costs.get(date) ?? 0) };
  }
  function look(rank) {
    const hue = 50 + (rank - MOST_SERIES) * GOLDEN_ANGLE;
    return rank < MOST_SERIES ? { tone: `series-${rank}` } : { colour: `oklch(${rank % 2 ? 0.8 : 0.55} 0.11 ${hue})` };
  }
  const groups = Map.groupBy(rows, (row) => named.indexOf(row[by] ?? null));
  const all = [
    ...named.map((name, index) => series(name || `No ${by}`, look(ranks.indexOf(name)), groups.get(index))),
    names.length > named.length && series("All others", { tone: "others" }, groups.get(-1)),
    total(rows, besides) > 0 && series("On own credentials", { tone: "own" }, rows, besides),
  ].filter(Boolean);
  if (!all.length) return nothingSpent();
  const chosen = h("p.note.below", "Choose a day to reach its sessions.");
  function onPick(bar) {
    const span = { since: `${dates[bar]}T00:00:00Z`, until: new Date(Date.parse(dates[bar]) + DAY).toISOString() };
    chosen.replaceChildren(h("a", { href: sessionsBehind(span) }, `The sessions of ${utcDate(dates[bar])}`));
  }
  const chart = stackedBars({
    label: `Spend by day and ${by}`,
    series: all,
    height: 190,
    format: usd,
    axisFormat: roundUsd,
    barLabel: (bar) => utcDay(dates[bar]),
    title: (bar) => utcDate(dates[bar]),
    onPick,
  });
  return [chart, chosen];
}

function spendRanking(rows, by, behind) {
  const { cost, besides } = leading(rows);
  const groups = [...Map.groupBy(rows, (row) => row[by] ?? "")].filter(([, group]) => total(group, "costUsd"));
  const items = groups.map(([name, group]) => ({
    label: behind({ [by]: name }, name || `No ${by}`),
    value: total(group, cost),
    note: besidesNote(total(group, besides)),
  }));
  return items.length ? ranking(items, usd) : nothingSpent();
}

const nothingSpent = () => empty("Nothing was spent", "No request in this period was billed.");

function losses(found, sentences, by, rows, behind) {
  const missed = found.filter(({ misses }) => misses);
  const items = missed.map(({ cause, where, lostUsd }) => {
    const place = where ? behind({ where }, where) : "No place: expired, unexplained or past ledger_days";
    const title = sentences.misses[cause]?.what;
    return { label: by === "where" ? place : h("span", { title }, behind({ cause }, words(cause))), value: lostUsd };
  });
  const uncached = rows.filter(cachesNothing);
  const culprits = uncached
    .slice(0, 3)
    .map(({ key, model }) => h("div", behind({ key: key ?? "", model }, key ? `${key} on ${model}` : model)));
  const finding = uncached.length > 0 && nothingCached(uncached);
  if (finding && total(rows, "cacheReadTokens")) finding.title = "Some callers cache nothing";
  const none = empty("No misses", "No turn lost what an earlier one had cached.");
  return [
    items.length ? ranking(items, usd, "miss") : !finding && none,
    finding && h("div.below", explanation({ ...finding, what: [finding.what, culprits] })),
  ];
}
