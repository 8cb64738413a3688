// One turn of a session, in full.

import { markIcon } from "../chart.js";
import { h } from "../dom.js";
import { duration, exactMoment, usd, whole } from "../format.js";
import { badge } from "../parts.js";
import { total } from "../sums.js";

export const TOKENS = [
  { name: "Read from cache", tone: "read", kind: "cache_read", field: "cacheReadTokens" },
  { name: "Written to cache", tone: "written", kind: "cache_write", field: "cacheWriteTokens" },
  { name: "Uncached", tone: "uncached", kind: "input", field: "inputTokens" },
  { name: "Output", tone: "output", kind: "output", field: "outputTokens" },
];

/** A row's tokens over all its attempts, under the names that rows of usage have. */
export function tokensOf({ usage = [] }) {
  const counts = usage.map((spent) => spent.counts);
  return Object.fromEntries(TOKENS.map(({ kind, field }) => [field, total(counts, kind)]));
}

export const explanation = ({ kind, title, what, detail, cost, advice }, place) =>
  h(
    "div.finding",
    kind ? markIcon(kind) : h("span"),
    h(
      "div",
      h("header", h("h3", title), place && h("span.note", place)),
      h("p", what, cost && [" ", h("b", `${cost}.`)]),
      Boolean(detail) && h("code.block", detail),
      advice && h("p.advice", h("b", "What to do: "), advice),
    ),
  );

export function turnDetails(turn, count) {
  const tone = turn.outcome === "ok" ? "good" : turn.outcome === "cancelled" ? "plain" : "error";
  const firstByte = turn.firstByteMs == null ? "" : `, first byte after ${duration(turn.firstByteMs)}`;
  const facts = [
    ["Time", exactMoment(turn.time)],
    ["Request id", h("code", turn.id)],
    ["Subagent", turn.agent && h("code", turn.agent)],
    ["Path", turn.path !== "/v1/messages" && turn.path],
    ["Model", turn.model],
    ["Cost", `${usd(turn.costUsd ?? 0)}${turn.estimated ? ", estimated" : ""}`],
    ...TOKENS.map(({ name, field }) => [name, turn[field] > 0 && `${whole(turn[field])} tokens`]),
    ["Took", `${duration(turn.totalMs)}${firstByte}`],
    ["Client", [turn.userAgent, turn.clientAddress].filter(Boolean).join(" at ")],
    ["Credential", turn.ownCredential && "The caller's own, so it counts against no budget"],
    ["Capture", turn.capture && h("code", turn.capture)],
    ["Upstream", turn.attempts?.length > 0 && h("ol.attempts", turn.attempts.map(attemptLine))],
  ];
  return [
    h(
      "header",
      h("h2", `Turn ${whole(turn.bar + 1)} of ${whole(count)}`),
      badge(tone, [turn.status || null, turn.outcome].filter(Boolean).join(" ")),
    ),
    turn.findings.map((finding) => explanation(finding)),
    h(
      "dl.facts",
      facts.map(([name, value]) => (value ? [h("dt", name), h("dd", value)] : null)),
    ),
  ];
}

const attemptLine = ({ provider, model, purpose, status, failure, requestId, ms = 0 }) =>
  h(
    "li",
    `${provider}/${model}`,
    h("small", [purpose !== "request" && purpose, status, failure, duration(ms)].filter(Boolean).join(" · ")),
    requestId && h("code", requestId),
  );
