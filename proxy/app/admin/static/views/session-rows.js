// Loading a session: its totals, and as many of its rows as a page can hold, around the turn that was asked for.

import { report } from "../api.js";
import { total } from "../sums.js";

const [PAGE, MOST_ROWS] = [1000, 10_000];

export const isTurn = (row) => !row.renewal && row.path === "/v1/messages";

/**
 * Gives `rows`, oldest first; `summaries`, one for each key that used the id; `earlier`, the count of turns before the
 * rows; and `ending`, the row that decides how it ended. A request that was refused unread has no session, and is alone.
 */
export async function loadSession({ id, key, turn }) {
  if (!id) return { rows: turn ? await rowsOf({ id: turn }) : [], summaries: [], earlier: 0 };
  const which = { session: id, key };
  const [latest, { sessions: summaries }] = await Promise.all([pages(which), report("sessions", which)]);
  const find = async (wanted) =>
    latest.rows.find((row) => row.id === wanted) ?? (wanted && (await rowsOf({ ...which, id: wanted }))[0]);
  const [asked, ending] = await Promise.all([find(turn), find(summaries[0]?.lastId)]);
  const isEarlier = asked && !latest.rows.some((row) => row.id === asked.id);
  const until = isEarlier ? new Date(Date.parse(asked.time) + 1).toISOString() : undefined;
  const { rows, isCut } = isEarlier ? await pages({ ...which, until }) : latest;
  const earlier = isCut ? await turnsBefore(which, rows[0]) : 0;
  return { rows, summaries, earlier, asked, ending, isPart: latest.isCut };
}

const rowsOf = async (query) => (await report("requests", query)).requests;

async function pages(query) {
  const rows = [];
  let before;
  do {
    const { requests, next } = await report("requests", { ...query, limit: PAGE, before });
    rows.push(...requests);
    before = next;
  } while (before && rows.length < MOST_ROWS);
  return { rows: rows.reverse(), isCut: Boolean(before) };
}

async function turnsBefore(which, { time }) {
  const { sessions } = await report("sessions", { ...which, until: time, sort: "cost" });
  return total(sessions, ({ matched }) => matched.turns);
}
