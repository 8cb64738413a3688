// What is worth saying about one request. A finding is `{kind, title, what, advice, detail}`; `kind` is its mark on the
// chart, and is absent for a routine decision.

import { usd, whole, words } from "./format.js";

export const KINDS = { error: "Error", miss: "Cache miss", failover: "Failover", heal: "Heal", repair: "Repair" };

export function findingsOf(row, sentences) {
  return [
    row.outcome !== "ok" && ending(row, sentences),
    row.cacheMiss && miss(row.cacheMiss, sentences),
    ...failovers(row.attempts ?? [], sentences),
    ...(row.reasons ?? []).map((code) => reasonFinding(code, sentences)),
  ].filter(Boolean);
}

export function reasonFinding(code, { reasons }) {
  return { title: words(code), ...reasons[code] };
}

function ending(row, { endings }) {
  const entry = endings[`${row.outcome} ${row.status}`] ?? endings[row.outcome];
  const upstream = row.upstreamError && [row.upstreamError.type, row.upstreamError.message].filter(Boolean).join(": ");
  return { title: words(row.outcome), ...entry, detail: upstream || row.error };
}

function miss({ cause, by, where, lostTokens, lostUsd }, { misses }) {
  const entry = misses[`${cause} ${by}`] ?? misses[cause];
  const cost = `${usd(lostUsd)} lost on ${whole(lostTokens)} tokens`;
  return { kind: "miss", title: `Cache miss: ${words(cause).toLowerCase()}`, ...entry, detail: where, cost };
}

/** A target was given up wherever the request starts afresh on another. */
function failovers(attempts, sentences) {
  return attempts.slice(1).flatMap((next, index) => {
    if (next.purpose !== "request") return [];
    const { provider, failure, status } = attempts[index];
    const entry = sentences.failovers[failure || status] ?? sentences.failovers[500];
    return { kind: "failover", title: `Failed over from ${provider} to ${next.provider}`, ...entry };
  });
}
