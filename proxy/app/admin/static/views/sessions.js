// Finding a session: by its id, by the id of one of its requests, by whose it was and when, or from a figure.

import { get, isDeveloper, report } from "../api.js";
import { fill, h } from "../dom.js";
import { DAY, duration, moment, percent, plural, usd, utcDate, whole, words } from "../format.js";
import { alertLine, attempt, badge, card, empty, field, heading, later, table, tabs } from "../parts.js";
import { go, link, rewrite } from "../route.js";
import { cachesNothing, hitRatio } from "../sums.js";

const [PAGE, LARGEST_PAGE, MOST_SHOWN] = [50, 1000, 10_000];
const HOUR = 3_600_000;
const LAST_SEARCH = "seamline-last-search";
// The filters that a figure's link brings, which the form has no field for.
const NARROWINGS = {
  key: (key) => (key ? `Key ${key}` : "No key"),
  team: (team) => (team ? `Team ${team}` : "No team"),
  model: (model) => (model ? `Model ${model}` : "No model"),
  provider: (provider) => (provider ? `Provider ${provider}` : "No provider"),
  missed: () => "With a cache miss",
  cause: (cause) => `Miss: ${words(cause).toLowerCase()}`,
  where: (where) => `Miss at ${where}`,
  reason: (reason) => `Reason ${reason}`,
  failover: (provider) => `Failed over from ${provider}`,
};

export const lastSearch = () => sessionStorage.getItem(LAST_SEARCH) ?? link("sessions");

/** The link from a figure to the sessions behind it. */
export const sessionsBehind = (filters) => link("sessions", { ...filters, sort: "cost" });

export function sessions({ shown, ...settings }) {
  const { q, name, since, until, failed, sort } = settings;
  const narrowed = Object.fromEntries(Object.entries(settings).filter(([one]) => Object.hasOwn(NARROWINGS, one)));
  const query = { ...narrowed, prefix: q, name, since, until, failed, sort };
  const isFiltered = Boolean(q || name || since || until || failed || Object.keys(narrowed).length);
  const quoted = q ? report("requests", { id: q, limit: 1 }) : { requests: [] };
  const count = Math.min(Math.max(Math.floor(shown) || 0, PAGE), MOST_SHOWN);
  const order = (label, value) => [label, link("sessions", { ...settings, sort: value }), sort === value];
  function list([found, { requests }]) {
    if (requests.length) return foundRequest(requests[0]);
    if (box.isConnected) sessionStorage.setItem(LAST_SEARCH, location.hash);
    return found.rows.length ? results(found, query, settings) : nothing(settings, isFiltered);
  }
  const box = h("div.card.flush", later(Promise.all([load(query, count), quoted]), list));
  return [
    heading(
      "Sessions",
      "Each conversation, with its subagents.",
      tabs("Order", [order("Latest first", undefined), order("Dearest first", "cost")]),
    ),
    searchForm(settings, isFiltered),
    chips(settings, narrowed),
    box,
    Boolean(failed && !q && !name) && refusedUnread({ ...narrowed, since, until }),
  ];
}

async function load(query, count, before) {
  const rows = [];
  do {
    const page = await report("sessions", { ...query, before, limit: Math.min(count - rows.length, LARGEST_PAGE) });
    rows.push(...page.sessions);
    before = page.next;
  } while (before && rows.length < count);
  return { rows, next: before };
}

function nothing({ q, name, since }, isFiltered) {
  if (!isFiltered) return empty("No sessions yet", "They appear here within seconds of their first request.");
  return empty(
    "No session matches",
    q && ["No session's id begins with ", h("code", q), ", or it is filtered out. A request's id must be whole. "],
    name && ["No key named like ", h("code", name), " has a session that fits. "],
    since && "Sessions are kept for ledger_days, and totals for longer. ",
    "Try fewer filters.",
  );
}

const localText = (time) => new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString();
const middle = (since, until) => (Date.parse(since) + Date.parse(until)) / 2;

/** The form speaks of the reader's day and time, and the URL of a span, which means the same in any zone. */
function spanOf(day, time) {
  if (!day && !time) return {};
  const start = new Date(`${day || localText(Date.now()).slice(0, 10)}T${time || "00:00"}`);
  if (!day && start > Date.now() + HOUR) start.setDate(start.getDate() - 1);
  // A day has 23 or 25 hours when the clocks change.
  const nextDay = new Date(start.getFullYear(), start.getMonth(), start.getDate() + 1);
  const [since, until] = time ? [+start - HOUR, +start + HOUR] : [start, nextDay];
  return { since: new Date(since).toISOString(), until: new Date(until).toISOString() };
}

/** What the form would hold for this span. It is empty for a span that the form cannot give. */
function dayAndTime({ since, until }) {
  if (!middle(since, until)) return {};
  const [day, time] = localText(middle(since, until)).slice(0, 16).split("T");
  const fits = (span) => span.since === since && span.until === until;
  return fits(spanOf(day, time)) ? { day, time } : fits(spanOf(day)) ? { day } : {};
}

function periodName({ since, until }) {
  const [first, last] = [Date.parse(since), Date.parse(until)];
  const isWholeDays = [first, last].every((time) => !(time % DAY));
  const [from, to] = isWholeDays ? [utcDate, (time) => utcDate(time - 1)] : [moment, moment];
  const ends = [first && `From ${from(first)}`, last && `to ${to(last)}`].filter(Boolean);
  return `${ends.join(" ") || "A period"}${isWholeDays ? ", UTC" : ""}`;
}

function chips(settings, narrowed) {
  function chip(label, without) {
    const href = link("sessions", { ...settings, ...without });
    return h("a.chip", { href, "aria-label": `Remove the filter: ${label}` }, label, h("span", "×"));
  }
  const all = Object.entries(narrowed).map(([name, value]) => chip(NARROWINGS[name](value), { [name]: null }));
  if ((settings.since || settings.until) && !dayAndTime(settings).day)
    all.push(chip(periodName(settings), { since: null, until: null }));
  return all.length > 0 && h("div.badges", all);
}

function searchForm(settings, isFiltered) {
  const { q, name, failed } = settings;
  const { day, time } = dayAndTime(settings);
  const names = h("datalist", { id: "key-names" });
  const suggest = ({ keys }) => names.append(...keys.map((key) => h("option", { value: key.name })));
  if (!isDeveloper()) get("keys").then(suggest, () => {}); // the list below reports a failure
  function onsubmit(event) {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(event.target));
    go("sessions", {
      ...settings,
      ...(day && { since: null, until: null }),
      ...spanOf(given.day, given.time),
      q: given.q.trim() || null,
      name: given.name?.trim() || null,
      failed: given.failed,
    });
  }
  const withErrors = h("input", { name: "failed", type: "checkbox", value: "true", checked: Boolean(failed) });
  const keyInput = h("input", { name: "name", value: name, list: names.id, placeholder: "Any", autocomplete: "off" });
  return h(
    "form.card.search",
    { role: "search", onsubmit },
    field("Session or request id", h("input", { name: "q", type: "search", value: q, spellcheck: "false" })),
    !isDeveloper() && field("Key", keyInput),
    field("Day", h("input", { name: "day", type: "date", value: day, max: "9999-01-01" })),
    field("Within an hour of", h("input", { name: "time", type: "time", value: time })),
    h("label.check", withErrors, "With errors"),
    h("div.actions", h("button.primary", "Search"), isFiltered && h("a.button", { href: link("sessions") }, "Clear")),
    names,
  );
}

/** A request id leads to one turn, so go straight there. The search is replaced, or Back would return here. */
function foundRequest({ id, session, key }) {
  if (location.hash.startsWith("#/sessions")) location.replace(link("session", { id: session, key, turn: id }));
}

function results(firstPage, query, settings) {
  const [box, alert] = [h("div"), alertLine()];
  const at = dayAndTime(settings).day && middle(query.since, query.until);
  const title = ({ session, key, matched }) =>
    h("a.id", { href: link("session", { id: session, key: key ?? "", at, turn: matched?.id }) }, session);
  const length = (row) => h("small", `Ran ${duration(Date.parse(row.lastTime) - Date.parse(row.firstTime))}`);
  const isAboutMisses = ["cause", "where", "missed"].some((name) => name in query);
  const matching = ({ matched }) => [
    h("b", usd(isAboutMisses ? matched.lostUsd : matched.costUsd)),
    h("small", `In ${plural(matched.turns, "turn")}`),
  ];
  const cost = ({ costUsd, ownCostUsd }) => [usd(costUsd), ownCostUsd > 0 && h("small", `${usd(ownCostUsd)} own`)];
  const columns = [
    ["Session", (row) => [title(row), h("small.name", row.lastModel)]],
    ["Key", (row) => [h("span.name", row.key ?? "–"), h("small.name", row.team)]],
    ["Last turn", (row) => [moment(row.lastTime), row.turns > 1 && length(row)], ".date"],
    ["Turns", (row) => whole(row.turns), ".number"],
    ["Hit ratio", (row) => percent(hitRatio([row])), ".number"],
    ["Cost", cost, ".number"],
    firstPage.rows[0].matched && [isAboutMisses ? "Lost to these" : "Cost of these", matching, ".number"],
    ["Health", health, ".whole"],
  ].filter(Boolean);
  function show({ rows, next }) {
    const onclick = attempt(alert, async () => {
      const more = await load(query, PAGE, next);
      if (!box.isConnected) return;
      show({ rows: [...rows, ...more.rows], next: more.next });
      box.querySelectorAll("tbody a")[rows.length]?.focus();
      rewrite("sessions", { ...settings, shown: rows.length + more.rows.length });
      sessionStorage.setItem(LAST_SEARCH, location.hash);
    });
    fill(box, table(columns, rows), next && h("button.quiet.more", { onclick }, "Show more sessions"), alert);
  }
  show(firstPage);
  return box;
}

function health(session) {
  const { lastOutcome, lastStatus, errors, subagentErrors, misses, lostUsd } = session;
  const hasDied = errors > 0 && !["ok", "cancelled"].includes(lastOutcome);
  const badges = [
    hasDied && badge("error", `Ended on an error · ${lastStatus >= 400 ? lastStatus : lastOutcome}`),
    !hasDied && errors > subagentErrors && badge("error", plural(errors - subagentErrors, "error")),
    subagentErrors > 0 && badge("error", plural(subagentErrors, "subagent error")),
    misses > 0 && badge("miss", `${plural(misses, "miss", "misses")} · ${usd(lostUsd)}`),
    cachesNothing(session) && badge("miss", "Nothing cached"),
  ].filter(Boolean);
  return h("div.badges", badges.length ? badges : badge("good", "Healthy"));
}

/** These count as failed requests too, and belong to no session. */
function refusedUnread(filters) {
  const columns = [
    ["Request", ({ id }) => h("a.id", { href: link("session", { turn: id }) }, id)],
    ["Key", ({ key }) => h("span.name", key ?? "–")],
    ["Time", ({ time }) => moment(time), ".date"],
    ["Error", ({ status, outcome, error }) => `${status || ""} ${error ?? outcome}`, ".whole"],
  ];
  return later(
    report("requests", { ...filters, session: "", failed: true, limit: PAGE }),
    ({ requests, next }) =>
      requests.length > 0 && card("Failed outside any session", next && `The latest ${PAGE}`, table(columns, requests)),
  );
}
