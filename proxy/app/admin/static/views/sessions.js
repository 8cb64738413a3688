// Finding a session: by its id, by the id of one of its requests, or by whose it was and roughly when.

import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { duration, moment, percent, plural, usd, whole } from "../format.js";
import { alertLine, attempt, badge, empty, field, heading, later, table } from "../parts.js";
import { go, link } from "../route.js";
import { hitRatio } from "../sums.js";

const PAGE = 50;
const HOUR = 3_600_000;

export function sessions({ q, key, since, until, failed }) {
  const query = { prefix: q, key, since, until, failed, limit: PAGE };
  const isFiltered = Boolean(q || key || since || until || failed);
  const quoted = q ? get("requests", { id: q, limit: 1 }) : { requests: [] };
  return [
    heading("Sessions", "Each conversation, with its subagents. Latest first."),
    searchForm({ q, key, failed, ...dayAndTime(since, until) }, isFiltered),
    h(
      "div.card.flush.listing",
      later(Promise.all([get("sessions", query), quoted]), ([page, { requests }]) => {
        if (requests.length) return foundRequest(requests[0]);
        if (page.sessions.length) return results(page, query);
        return isFiltered
          ? empty("No session matches", "Give the start of a session id or a whole request id, or try fewer filters.")
          : empty("No sessions yet", "They appear here within seconds of their first request.");
      }),
    ),
  ];
}

const localText = (time) => new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString();
const middle = (since, until) => (Date.parse(since) + Date.parse(until)) / 2;

/** The form speaks of the reader's day and time, and the URL of a span, which means the same in any zone. */
function spanOf(day, time) {
  if (!day && !time) return {};
  let start = Date.parse(`${day || localText(Date.now()).slice(0, 10)}T${time || "00:00"}`);
  if (!day && start > Date.now() + HOUR) start -= 24 * HOUR;
  const [since, until] = time ? [start - HOUR, start + HOUR] : [start, start + 24 * HOUR];
  return { since: new Date(since).toISOString(), until: new Date(until).toISOString() };
}

function dayAndTime(since, until) {
  if (!middle(since, until)) return {};
  const [day, time] = localText(middle(since, until)).slice(0, 16).split("T");
  return Date.parse(until) - Date.parse(since) === 2 * HOUR ? { day, time } : { day };
}

function searchForm({ q, key, day, time, failed }, isFiltered) {
  const names = h("datalist", { id: "key-names" });
  const suggest = ({ keys }) => names.append(...keys.map(({ name }) => h("option", { value: name })));
  get("keys").then(suggest, () => {}); // the list below reports a failure
  function onsubmit(event) {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(event.target));
    go("sessions", {
      q: given.q.trim(),
      key: given.key.trim(),
      ...spanOf(given.day, given.time),
      failed: given.failed,
    });
  }
  const withErrors = h("input", { name: "failed", type: "checkbox", value: "true", checked: Boolean(failed) });
  return h(
    "form.card.search",
    { role: "search", onsubmit },
    field("Session or request id", h("input", { name: "q", type: "search", value: q, spellcheck: "false" })),
    field("Key", h("input", { name: "key", value: key, list: names.id, placeholder: "Any", autocomplete: "off" })),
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

function results(firstPage, query) {
  const [box, alert] = [h("div"), alertLine()];
  const at = middle(query.since, query.until) || null;
  const title = ({ session, key }) => h("a.id", { href: link("session", { id: session, key, at }) }, session);
  const length = (row) => h("small", `Ran ${duration(Date.parse(row.lastTime) - Date.parse(row.firstTime))}`);
  const columns = [
    ["Session", (row) => [title(row), h("small.name", row.lastModel)]],
    ["Key", (row) => [h("span.name", row.key ?? "–"), h("small.name", row.team)]],
    ["Last turn", (row) => [moment(row.lastTime), row.turns > 1 && length(row)]],
    ["Turns", (row) => whole(row.turns), ".number.wide"],
    ["Hit ratio", (row) => percent(hitRatio([row])), ".number.wide"],
    ["Cost", (row) => usd(row.costUsd), ".number.wide"],
    ["Health", health],
  ];
  function show(rows, before) {
    const onclick = attempt(alert, async () => {
      const page = await get("sessions", { ...query, before });
      show([...rows, ...page.sessions], page.next);
      box.querySelectorAll("tbody a")[rows.length]?.focus();
    });
    fill(box, table(columns, rows), before && h("button.quiet.more", { onclick }, "Show older sessions"), alert);
  }
  show(firstPage.sessions, firstPage.next);
  return box;
}

function health({ lastOutcome, lastStatus, errors, misses, lostUsd }) {
  const hasDied = errors > 0 && !["ok", "cancelled"].includes(lastOutcome);
  return h(
    "div.badges",
    errors > 0 &&
      badge(
        "error",
        hasDied ? `Ended on an error · ${lastStatus >= 400 ? lastStatus : lastOutcome}` : plural(errors, "error"),
      ),
    misses > 0 && badge("miss", `${plural(misses, "miss", "misses")} · ${usd(lostUsd)}`),
    !errors && !misses && badge("good", "Healthy"),
  );
}
