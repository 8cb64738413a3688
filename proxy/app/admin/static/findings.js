// What is worth saying about one request. A finding is `{kind, title, what, advice, detail}`; `kind` is its mark on the
// chart, and is absent for a routine decision.

import { compact, usd, whole, words } from "./format.js";
import { avoidableCost, total } from "./sums.js";

export const KINDS = {
  error: "Error",
  miss: "Cache miss",
  failover: "Failover",
  heal: "Heal",
  repair: "Repair",
  renewal: "Renewal",
};

export function findingsOf(row, sentences) {
  if (row.renewal) return [renewal(row)];
  const moves = failovers(row, sentences);
  return [
    row.outcome !== "ok" && ending(row, moves.length > 0, sentences),
    row.cacheMiss && miss(row, sentences),
    ...moves,
    ...(row.reasons ?? []).map((code) => reasonFinding(code, sentences)),
  ].filter(Boolean);
}

export function reasonFinding(code, { reasons }) {
  return { title: words(code), ...(Object.hasOwn(reasons, code) && reasons[code]) };
}

/** For totals of which `cachesNothing` holds. */
export const nothingCached = (rows) => ({
  kind: "miss",
  title: "Nothing is cached",
  what:
    `${compact(total(rows, "inputTokens"))} input tokens were paid at full price, in requests that cost ` +
    `${usd(total(rows, "costUsd"))}. If each prompt began with the one before, caching would have saved about ` +
    `${usd(total(rows, avoidableCost))} of that.`,
  advice: 'Mark the prompt with cache_control, or have add_markers = "on" set under [cache] in Seamline.',
});

const errorText = ({ upstreamError, error }) =>
  [upstreamError?.type, upstreamError?.message].filter(Boolean).join(": ") || error;

const renewal = (row) => ({
  kind: "renewal",
  title: row.outcome === "ok" ? "Cache renewed" : "Renewal failed",
  what:
    row.outcome === "ok"
      ? "Seamline read the cache during a pause, so that the next turn would find it. This is no turn."
      : "Seamline could not keep the cache warm, and stopped trying. The client saw nothing of it.",
  detail: errorText(row),
});

function ending(row, hasFailedOver, { endings }) {
  const { outcome, status, agent } = row;
  const entry =
    endings[`${outcome} ${status}`] ?? endings[`${outcome} ${Math.floor(status / 100)}xx`] ?? endings[outcome];
  const { title = words(outcome), advice, variants = {} } = entry ?? {};
  return {
    ...entry,
    title: agent ? `Subagent ${agent}: ${title}` : title,
    advice: (hasFailedOver && variants.all) || (row.ownCredential && variants.own) || advice,
    detail: errorText(row),
  };
}

function miss({ cacheMiss: { cause, by, where, lostTokens, lostUsd }, userAgent }, sentences) {
  const { what, advice, variants = {}, verdict = "" } = sentences.misses[cause] ?? {};
  const isClaudeCode = ["client", "idle"].includes(by) && userAgent?.startsWith(sentences.claudeCodeAgent);
  const author = isClaudeCode ? "claude-code" : by;
  const parts = { author: sentences.authors[author], where, cost: usd(lostUsd) };
  return {
    kind: "miss",
    title: `Cache miss: ${words(cause).toLowerCase()}`,
    verdict: verdict.replace(/\{(\w+)\}/g, (_, name) => parts[name]),
    what: `${what ?? ""} ${whole(lostTokens)} tokens were not read from the cache.`,
    advice: variants[author] ?? advice,
  };
}

/** A target was given up wherever the request starts afresh on another. One that waited tries the same again. */
function failovers({ attempts = [], outcome }, sentences) {
  return attempts.slice(1).flatMap((next, index) => {
    const given = attempts[index];
    const [from, to] = [given, next].map((one) => `${one.provider}/${one.model}`);
    if (next.purpose !== "request" || from === to) return [];
    const { what, advice } = sentences.failovers[given.failure || given.status] ?? sentences.failovers[500];
    const title = `Failed over from ${from} to ${to}`;
    return { kind: "failover", title, what, advice: outcome === "ok" && advice };
  });
}
