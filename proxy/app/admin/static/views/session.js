// One session: its turns as a chart, what went wrong in them, and one turn in full.

import { glossary, usage } from "../api.js";
import { stackedBars } from "../chart.js";
import { fill, h } from "../dom.js";
import { findingsOf, KINDS, nothingCached } from "../findings.js";
import { clock, compact, DAY, duration, moment, percent, plural, usd, whole } from "../format.js";
import { card, empty, firstFew, heading, later, stat, table } from "../parts.js";
import { currentRoute, link, rewrite } from "../route.js";
import { cachesNothing, hitRatio, total } from "../sums.js";
import { isTurn, loadSession } from "./session-rows.js";
import { lastSearch } from "./sessions.js";
import { explanation, TOKENS, tokensOf, turnDetails } from "./turn.js";

const MOST_LANES = 6;

export function session(settings) {
  return [
    h("a.back", { href: lastSearch() }, "← Sessions"),
    later(Promise.all([loadSession(settings), glossary()]), ([loaded, sentences]) =>
      loaded.rows.length ? page(loaded, settings, sentences) : notFound(settings.id ?? settings.turn ?? ""),
    ),
  ];
}

const notFound = (id) =>
  h(
    "div.card",
    empty(
      "No such session",
      ["No session or request has the id ", h("code", id), ". It may be cut short, or older than the ledger keeps. "],
      h("a", { href: link("sessions", { q: id }) }, "Search for ids that begin so"),
    ),
  );

function described({ rows, earlier }, sentences) {
  let number = earlier;
  function label(row) {
    if (isTurn(row)) return `Turn ${whole(++number)}`;
    return row.renewal ? "Renewal" : row.path.endsWith("/count_tokens") ? "Token count" : "Other call";
  }
  return rows.map((row, bar) => ({
    ...{ ...row, ...tokensOf(row) },
    ...{ bar, isTurn: isTurn(row), label: label(row), findings: findingsOf(row, sentences) },
  }));
}

function page(loaded, settings, sentences) {
  const { summaries, ending, isPart } = loaded;
  const turns = described(loaded, sentences);
  const agents = agentsOf(turns);
  const count = Math.max(total(summaries, "turns"), loaded.earlier + turns.filter((turn) => turn.isTurn).length);
  const details = h("section.card.turn", { "aria-label": "The chosen turn", tabindex: -1 });
  const address = (turn) => ({ id: settings.id, key: settings.key, turn });
  // A link changes the URL a moment before the next view is drawn.
  const isStillHere = () =>
    details.isConnected && currentRoute().view === "session" && currentRoute().settings.id === settings.id;
  let timer;
  const chart = turnChart(turns, agents, (bar) => {
    fill(details, turnDetails(turns[bar], count));
    // Browsers limit how often the URL may change, and a held arrow key would pass that.
    clearTimeout(timer);
    timer = setTimeout(() => isStillHere() && rewrite("session", address(turns[bar].id)), 150);
  });
  function reveal() {
    details.scrollIntoView({ block: "nearest" });
    details.focus({ preventScroll: true });
  }
  function turnButton({ id }, label) {
    const turn = turns.find((one) => one.id === id);
    if (!turn) return h("a", { href: link("session", address(id)) }, "Open that turn");
    return h("button.link", { onclick: () => (chart.pick(turn.bar), reveal()) }, label ?? turn.label);
  }
  const wanted = loaded.asked?.id ?? settings.turn;
  const chosen = wanted ? turns.find(({ id }) => id === wanted) : firstChoice(turns, ending, settings.at);
  if (chosen) chart.pick(chosen.bar);
  else fill(details, empty("Turn not found", "This session has no turn with the id ", h("code", wanted), "."));
  if (wanted) requestAnimationFrame(reveal);
  const part = `${whole(turns.length)} of its requests are drawn, from ${moment(turns[0].time)}`;
  return [
    heading(h("span.id", settings.id ?? settings.turn), summary(turns, summaries)),
    ending && verdict(ending, sentences, turnButton),
    summaries.length > 0 && totals(summaries, turns, agents, count),
    card("Tokens in each turn", isPart ? part : "Choose a turn to read it", chart),
    h(
      "div.split",
      h(
        "div.later",
        card("What happened", isPart && "In the turns that are drawn", happenings(turns, summaries, turnButton)),
        agents.length > 1 && card("Agents", null, agentTable(agents, settings, turnButton)),
      ),
      details,
    ),
  ];
}

const errorOf = (findings) => findings.find(({ kind }) => kind === "error");

/** The error nearest the time searched for; else the one that ended it; else the last turn worth a look. */
function firstChoice(turns, ending, at) {
  const distance = ({ time }) => Math.abs(Date.parse(time) - (Number(at) || Date.now()));
  const failed = turns.filter(({ findings }) => errorOf(findings)).sort((a, b) => distance(a) - distance(b));
  const fatal = at ? undefined : failed.find(({ id }) => id === ending?.id);
  return fatal ?? failed[0] ?? turns.findLast((turn) => turn.cacheMiss) ?? turns.findLast(isTurn) ?? turns.at(-1);
}

function summary(turns, summaries) {
  const distinct = (name) => [...new Set(turns.map((turn) => turn[name]).filter(Boolean))].slice(0, 4).join(", ");
  const last = turns.findLast((turn) => !turn.renewal) ?? turns.at(-1);
  const start = Math.min(Date.parse(turns[0].time), ...summaries.map(({ firstTime }) => Date.parse(firstTime)));
  const end = Math.max(Date.parse(last.time) + last.totalMs, ...summaries.map(({ lastTime }) => Date.parse(lastTime)));
  const facts = [
    distinct("key") && `Key ${distinct("key")}`,
    distinct("team") && `Team ${distinct("team")}`,
    distinct("model"),
    `${moment(start)}, for ${duration(end - start)}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function verdict(ending, sentences, turnButton) {
  const error = errorOf(findingsOf(ending, sentences));
  const title = error && `Ended on an error at ${clock(ending.time)}. ${error.title}`;
  return error && h("section.verdict", explanation({ ...error, title }, turnButton(ending)));
}

function totals(summaries, turns, agents, count) {
  const sum = (field) => total(summaries, field);
  const [subagents, renewals] = [agents.filter(({ id }) => id).length, turns.filter((turn) => turn.renewal).length];
  const costNotes = [
    sum("ownCostUsd") > 0 && `${usd(sum("ownCostUsd"))} on the caller's own credential`,
    turns.some((turn) => turn.estimated && turn.costUsd) && "Partly estimated",
    sum("unpricedUsd") > 0 && `About ${usd(sum("unpricedUsd"))} more has no price`,
  ];
  const company = [subagents && plural(subagents, "subagent"), renewals && plural(renewals, "renewal")].filter(Boolean);
  return h(
    "dl.stats",
    stat("Cost", usd(sum("costUsd")), costNotes.filter(Boolean).join(" · ") || "For all its turns"),
    stat("Turns", whole(count), company.length ? `With ${company.join(" and ")}` : "No subagents"),
    stat("Cache hit ratio", percent(hitRatio(summaries)), `${compact(sum("cacheReadTokens"))} tokens read`),
    stat("Lost to cache misses", usd(sum("lostUsd")), plural(sum("misses"), "miss", "misses")),
  );
}

const agentName = (id) => (id ? `Subagent ${id}` : "Main");

function agentsOf(turns) {
  const groups = [...Map.groupBy(turns, (turn) => turn.agent ?? "")].sort(([a], [b]) => Boolean(a) - Boolean(b));
  return groups.map(([id, own]) => ({ id, name: agentName(id), turns: own }));
}

function turnChart(turns, agents, onPick) {
  const barsOf = (some) => some.map(({ bar }) => bar);
  const marked = (kind) => barsOf(turns.filter(({ findings }) => findings.some((found) => found.kind === kind)));
  const marks = Object.entries(KINDS).map(([kind, name]) => ({ kind, name, bars: marked(kind) }));
  const lanes = agents.slice(0, MOST_LANES).map(({ name, turns: own }) => ({ name, bars: barsOf(own) }));
  const others = agents.slice(MOST_LANES).flatMap((agent) => barsOf(agent.turns));
  if (others.length) lanes.push({ name: "Others", bars: others });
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
    title: (bar) => `${turns[bar].label} · ${agentName(turns[bar].agent)} · ${usd(turns[bar].costUsd ?? 0)}`,
    notes: (bar) => turns[bar].findings.filter(({ kind }) => kind),
    onPick,
  });
}

/** A mend recurs on every later turn and a client retries an error, so what repeats is told once. */
function happenings(turns, summaries, turnButton) {
  const all = turns.flatMap((turn) => turn.findings.filter(({ kind }) => kind).map((finding) => ({ finding, turn })));
  const identity = ({ finding, turn }) => (finding.kind === "miss" ? turn : `${finding.title} ${finding.detail}`);
  const groups = [...Map.groupBy(all, identity).values()];
  const uncached = summaries.filter(cachesNothing);
  if (uncached.length) groups.unshift([{ finding: nothingCached(uncached) }]);
  if (!groups.length) return empty("Nothing went wrong", "No miss, repair, heal, failover or error in any turn.");
  function item([{ finding, turn }, ...again]) {
    const repeats = again.length > 0 && ` and ${whole(again.length)} more`;
    return h("li", explanation(finding, turn && [turnButton(turn), repeats, ` · ${clock(turn.time)}`]));
  }
  return firstFew(h("ol.happenings"), groups, item, 12);
}

function agentTable(agents, { id: session, key }, turnButton) {
  const drawn = new Map(agents.map(({ id, turns }) => [id, turns]));
  function name({ agent }) {
    const first = drawn.get(agent ?? "")?.[0];
    return first ? turnButton(first, agentName(agent)) : agentName(agent);
  }
  const columns = [
    ["Agent", name],
    ["Requests", (row) => whole(row.requests), ".number"],
    ["Hit ratio", (row) => percent(hitRatio([row])), ".number"],
    ["Cost", (row) => usd(row.costUsd), ".number"],
  ];
  return later(usage("agent", { session, key }), (rows) => table(columns, rows));
}
