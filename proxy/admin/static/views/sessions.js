// Finding a session: by its id, by the id of one of its requests, or by whose it was and roughly when.

import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { duration, moment, percent, plural, usd, whole } from "../format.js";
import { alertLine, attempt, badge, empty, field, heading, later, table } from "../parts.js";
import { go, link } from "../route.js";
import { hitRatio } from "../sums.js";

const PAGE = 50;
const HOUR = 3_600_000;

export function sessions({ q = "", key, at, failed }) {
  const around = Date.parse(at);
  const span = around ? { since: new Date(around - HOUR).toISOString(), until: new Date(around + HOUR).toISOString() } : {};
  const query = { q, key, failed, limit: PAGE, ...span };
  const isFiltered = Boolean(q || key || around || failed);
  const quoted = q ? get("requests", { id: q, limit: 1 }) : { requests: [] };
  return [
    heading("Sessions", "Each conversation, with its subagents. Latest first."),
    searchForm({ q, key, around, failed }, isFiltered),
    h(
      "div.card.flush",
      later(Promise.all([get("sessions", query), quoted]), ([page, { requests }]) => {
        if (requests.length) return foundRequest(requests[0]);
        if (page.sessions.length) return results(page, query, around ? at : null);
        return isFiltered
          ? empty("No session matches", "Give the start of a session id or a whole request id, or try fewer filters.")
          : empty("No sessions yet", "They appear here within seconds of their first request.");
      }),
    ),
  ];
}

function searchForm({ q, key, around, failed }, isFiltered) {
  const names = h("datalist", { id: "key-names" });
  get("keys").then(
    ({ keys }) => fill(names, keys.map(({ name }) => h("option", { value: name }))),
    () => {}, // these are only suggestions, and the list below reports the failure
  );
  function onsubmit(event) {
    event.preventDefault();
    const given = Object.fromEntries(new FormData(event.target));
    go("sessions", { ...given, q: given.q.trim(), key: given.key.trim(), at: given.at && new Date(given.at).toISOString() });
  }
  const localTime = around ? new Date(around - new Date(around).getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
  return h(
    "form.card.search",
    { role: "search", onsubmit },
    field("Session or request id", h("input", { name: "q", type: "search", value: q, spellcheck: "false" })),
    field("Key", h("input", { name: "key", value: key, list: names.id, placeholder: "Any", autocomplete: "off" })),
    field("Within an hour of", h("input", { name: "at", type: "datetime-local", value: localTime, max: "9999-01-01T00:00" })),
    h("label.check", h("input", { name: "failed", type: "checkbox", value: "true", checked: Boolean(failed) }), "With errors"),
    h("div.actions", h("button.primary", "Search"), isFiltered && h("a.button", { href: link("sessions") }, "Clear")),
    names,
  );
}

/** A request id leads to one turn, so go straight there. The search is replaced, or Back would return here. */
function foundRequest({ id, session, key }) {
  if (location.hash.startsWith("#/sessions")) location.replace(link("session", { id: session, key, turn: id }));
}

function results(firstPage, query, at) {
  const [box, alert] = [h("div"), alertLine()];
  const columns = [
    ["Session", (row) => h("a.id", { href: link("session", { id: row.session, key: row.key, at }) }, row.session)],
    ["Key", (row) => [h("span.name", row.key ?? "–"), h("small.name", row.team)]],
    ["Last turn", (row) => [moment(row.last), h("small", `Ran ${duration(new Date(row.last) - new Date(row.first))}`)], ".wide"],
    ["Turns", (row) => whole(row.requests), ".number.wide"],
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

function health({ lastOutcome, errors, misses, lostUsd }) {
  const hasDied = errors > 0 && !["ok", "cancelled"].includes(lastOutcome);
  return h(
    "div.badges",
    errors > 0 && badge("error", hasDied ? "Ended on an error" : plural(errors, "error")),
    misses > 0 && badge("miss", `${plural(misses, "miss", "misses")} · ${usd(lostUsd)}`),
    !errors && !misses && badge("good", "Healthy"),
  );
}
