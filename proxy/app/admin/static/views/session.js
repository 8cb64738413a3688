// One session: its turns as a chart, what went wrong in them, and one turn in full.

import { get, glossary } from "../api.js";
import { stackedBars } from "../chart.js";
import { fill, h } from "../dom.js";
import { findingsOf, KINDS } from "../findings.js";
import { clock, compact, DAY, duration, moment, percent, plural, usd, whole } from "../format.js";
import { card, empty, firstFew, heading, later, stat, table } from "../parts.js";
import { link } from "../route.js";
import { hitRatio, total } from "../sums.js";
import { explanation, TOKENS, tokensOf, turnDetails } from "./turn.js";

const [PAGE, MOST_TURNS, MOST_LANES] = [1000, 10_000, 6];

export function session(settings) {
  return [
    h("a.back", { href: link("sessions") }, "← Sessions"),
    later(Promise.all([load(settings), glossary()]), ([{ rows, isCut }, sentences]) => {
      if (!rows.length) return empty("No such session", "Its rows may be older than the ledger keeps them.");
      const turns = rows.map((row, bar) => ({ ...row, ...tokensOf(row), bar, findings: findingsOf(row, sentences) }));
      return page(turns, settings, isCut);
    }),
  ];
}

/** Oldest first. A request that was refused before it was read has no session, and is shown alone. */
async function load({ id, key, turn }) {
  if (!id) return { rows: turn ? (await get("requests", { id: turn })).requests : [] };
  const rows = [];
  let before;
  do {
    const { requests, next } = await get("requests", { session: id, key, limit: PAGE, before });
    rows.push(...requests);
    before = next;
  } while (before && rows.length < MOST_TURNS);
  return { rows: rows.reverse().sort((a, b) => Date.parse(a.time) - Date.parse(b.time)), isCut: Boolean(before) };
}

function page(turns, settings, isCut) {
  const agents = agentsOf(turns);
  const details = h("section.card.turn", { "aria-label": "The chosen turn" });
  let rewrite;
  const chart = turnChart(turns, agents, (bar) => {
    fill(details, turnDetails(turns[bar], turns.length));
    // Browsers limit how often the URL may change, and a held arrow key would pass that.
    clearTimeout(rewrite);
    const url = link("session", { id: settings.id, key: settings.key, turn: turns[bar].id });
    rewrite = setTimeout(() => details.isConnected && history.replaceState(null, "", url), 150);
  });
  function turnButton({ bar }, label = `Turn ${whole(bar + 1)}`) {
    const onclick = () => {
      chart.pick(bar);
      details.scrollIntoView({ block: "nearest" });
    };
    return h("button.link", { onclick }, label);
  }
  chart.pick(firstChoice(turns, settings).bar);
  return [
    heading(h("span.id", settings.id ?? settings.turn), summary(turns)),
    verdict(turns.at(-1), turnButton),
    totals(turns, agents),
    card(
      "Tokens in each turn",
      isCut ? `Only the latest ${whole(turns.length)} turns` : "Choose a turn to read it",
      chart,
    ),
    h(
      "div.split",
      h(
        "div.later",
        card("What happened", null, happenings(turns, turnButton)),
        agents.length > 1 && card("Agents", null, agentTable(agents, turnButton)),
      ),
      details,
    ),
  ];
}

const errorOf = (turn) => turn.findings.find(({ kind }) => kind === "error");

/** The turn that was asked for; else the error nearest the time searched for; else the last turn worth a look. */
function firstChoice(turns, { turn: id, at }) {
  const distance = ({ time }) => Math.abs(Date.parse(time) - (Number(at) || Date.now()));
  const failed = turns.filter(errorOf).sort((a, b) => distance(a) - distance(b));
  return turns.find((turn) => turn.id === id) ?? failed[0] ?? turns.findLast((turn) => turn.cacheMiss) ?? turns.at(-1);
}

function summary(turns) {
  const [first, last] = [turns[0], turns.at(-1)];
  const distinct = (name) => [...new Set(turns.map((turn) => turn[name]).filter(Boolean))].slice(0, 4).join(", ");
  const facts = [
    first.key && `Key ${distinct("key")}`,
    first.team && `Team ${distinct("team")}`,
    distinct("model"),
    `${moment(first.time)}, for ${duration(Date.parse(last.time) + last.totalMs - Date.parse(first.time))}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function verdict(last, turnButton) {
  const error = errorOf(last);
  const title = error && `Ended on an error at ${clock(last.time)}. ${error.title}`;
  return error && h("section.verdict", explanation({ ...error, title }, turnButton(last)));
}

function totals(turns, agents) {
  const misses = turns.flatMap((turn) => turn.cacheMiss ?? []);
  const subagents = agents.filter(({ id }) => id).length;
  const isEstimated = turns.some((turn) => turn.estimated);
  return h(
    "dl.stats",
    stat("Cost", usd(total(turns, "costUsd")), isEstimated ? "Partly estimated" : "For all its turns"),
    stat("Turns", whole(turns.length), subagents ? `With ${plural(subagents, "subagent")}` : "No subagents"),
    stat("Cache hit ratio", percent(hitRatio(turns)), `${compact(total(turns, "cacheReadTokens"))} tokens read`),
    stat("Lost to cache misses", usd(total(misses, "lostUsd")), plural(misses.length, "miss", "misses")),
  );
}

function agentsOf(turns) {
  const groups = [...Map.groupBy(turns, (turn) => turn.agent ?? "")].sort(([a], [b]) => Boolean(a) - Boolean(b));
  const offset = groups[0][0] ? 1 : 0;
  return groups.map(([id, own], index) => ({ id, name: id ? `Sub ${index + offset}` : "Main", turns: own }));
}

function turnChart(turns, agents, onPick) {
  const barsOf = (some) => some.map(({ bar }) => bar);
  const marked = (kind) => barsOf(turns.filter(({ findings }) => findings.some((found) => found.kind === kind)));
  const marks = Object.entries(KINDS).map(([kind, name]) => ({ kind, name, bars: marked(kind) }));
  const lanes = agents.slice(0, MOST_LANES).map(({ name, turns: own }) => ({ name, bars: barsOf(own) }));
  const others = agents.slice(MOST_LANES).flatMap((agent) => barsOf(agent.turns));
  if (others.length) lanes.push({ name: "Others", bars: others });
  const names = new Map(agents.map(({ id, name }) => [id, name]));
  const spansDays = Date.parse(turns.at(-1).time) - Date.parse(turns[0].time) > DAY;
  return stackedBars({
    label: "Tokens in each turn",
    series: TOKENS.map(({ name, tone, field }) => ({ name, tone, values: turns.map((turn) => turn[field]) })),
    marks: marks.filter(({ bars }) => bars.length),
    lanes: agents.length > 1 ? lanes : [],
    height: 180,
    format: whole,
    axisFormat: compact,
    barLabel: (bar) => (spansDays ? moment : clock)(turns[bar].time),
    title: (bar) => `Turn ${whole(bar + 1)} · ${names.get(turns[bar].agent ?? "")} · ${usd(turns[bar].costUsd ?? 0)}`,
    notes: (bar) => turns[bar].findings.filter(({ kind }) => kind),
    onPick,
  });
}

/** A mend recurs on every later turn and a client retries an error, so what repeats is told once. */
function happenings(turns, turnButton) {
  const all = turns.flatMap((turn) => turn.findings.filter(({ kind }) => kind).map((finding) => ({ finding, turn })));
  const identity = ({ finding, turn }) => (finding.kind === "miss" ? turn : `${finding.title} ${finding.detail}`);
  const groups = [...Map.groupBy(all, identity).values()];
  if (!groups.length) return empty("Nothing went wrong", "No miss, repair, heal, failover or error in any turn.");
  function item([{ finding, turn }, ...again]) {
    const repeats = again.length > 0 && ` and ${whole(again.length)} more`;
    return h("li", explanation(finding, [turnButton(turn), repeats, ` · ${clock(turn.time)}`]));
  }
  return firstFew(h("ol.happenings"), groups, item, 12);
}

const agentTable = (agents, turnButton) =>
  table(
    [
      ["Agent", ({ name, id, turns }) => [turnButton(turns[0], name), h("small.id", id)]],
      ["Turns", ({ turns }) => whole(turns.length), ".number"],
      ["Hit ratio", ({ turns }) => percent(hitRatio(turns)), ".number"],
      ["Cost", ({ turns }) => usd(total(turns, "costUsd")), ".number"],
    ],
    agents,
  );
