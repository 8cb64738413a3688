// One turn of a session, in full.

import { markIcon } from "../chart.js";
import { h } from "../dom.js";
import { duration, exactMoment, usd, whole } from "../format.js";
import { badge } from "../parts.js";
import { total } from "../sums.js";

export const TOKENS = [
  { name: "Cache read", tone: "read", kind: "cache_read", field: "cacheReadTokens" },
  { name: "Cache write", tone: "written", kind: "cache_write", field: "cacheWriteTokens" },
  { name: "Uncached input", tone: "uncached", kind: "input", field: "inputTokens" },
  { name: "Output", tone: "output", kind: "output", field: "outputTokens" },
];

/** A row's tokens over all its attempts, under the names that rows of usage have. */
export function tokensOf({ usage = [] }) {
  const counts = usage.map((spent) => spent.counts);
  return Object.fromEntries(TOKENS.map(({ kind, field }) => [field, total(counts, kind)]));
}

export const explanation = ({ kind, title, verdict, what, detail, advice }, place) =>
  h(
    "div.finding",
    kind ? markIcon(kind) : h("span"),
    h(
      "div",
      h("header", h("h3", title), place && h("span.note", place)),
      h("p", verdict && [h("b", verdict), " "], what),
      Boolean(detail) && h("code.block", detail),
      advice && h("p.advice", h("b", "What to do: "), advice),
    ),
  );

/** The client's own label names the model that it asked for, which need not be the one that advised. */
function advisers({ advisedBy, usage = [] }) {
  const billed = usage.filter(({ role }) => role === "advisor").map(({ provider, model }) => `${provider}/${model}`);
  return [...new Set(advisedBy ?? billed)].join(", ");
}

function ownPart({ ownCredential, ownCostUsd }) {
  if (ownCostUsd != null) return `The caller's own for ${usd(ownCostUsd)}, and the company's for the rest`;
  return ownCredential && "The caller's own, so it counts against no budget";
}

export function turnDetails(turn, count) {
  const tone = turn.outcome === "ok" ? "good" : turn.outcome === "cancelled" ? "plain" : "error";
  const firstByte = turn.firstByteMs == null ? "" : `, first byte after ${duration(turn.firstByteMs)}`;
  const facts = [
    ["Time", exactMoment(turn.time)],
    ["Request id", h("code", turn.id)],
    ["Subagent", turn.agent && h("code", turn.agent)],
    ["Path", turn.path !== "/v1/messages" && turn.path],
    ["Model", turn.model],
    ["Advised by", advisers(turn)],
    ["Cost", `${usd(turn.costUsd ?? 0)}${turn.estimated && !turn.unpricedUsd ? ", estimated" : ""}`],
    ["Unpriced", turn.unpricedUsd && `About ${usd(turn.unpricedUsd)} more, on a model with no price`],
    ...TOKENS.map(({ name, field }) => [name, turn[field] > 0 && `${whole(turn[field])} tokens`]),
    ["Took", `${duration(turn.totalMs)}${firstByte}`],
    ["Queued", turn.queuedMs && `${duration(turn.queuedMs)}, for the provider's rate limit`],
    ["Client", [turn.userAgent, turn.clientAddress].filter(Boolean).join(" at ")],
    ["Credential", ownPart(turn)],
    ["Capture", turn.capture && h("code", turn.capture)],
    ["Upstream", turn.attempts?.length > 0 && h("ol.attempts", turn.attempts.map(attemptLine))],
  ];
  return [
    h(
      "header",
      h("h2", turn.isTurn ? `${turn.label} of ${whole(count)}` : turn.label),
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
