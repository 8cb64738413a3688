// Arithmetic on rows of usage.

const SMALLEST_CACHED = 4096; // every model caches a prompt of this many tokens

/** `figure` is a field's name, or a function of a row. */
export const total = (rows, figure) =>
  rows.reduce((sum, row) => sum + (typeof figure === "function" ? figure(row) : (row[figure] ?? 0)), 0);

/** What the company paid, which leaves out calls on people's own credentials. */
export const companyCost = ({ costUsd, ownCostUsd }) => costUsd - ownCostUsd;

/** `[name, sum]` for each value of `by`, largest first. */
export function totalsBy(rows, by, figure) {
  const groups = [...Map.groupBy(rows, (row) => row[by] ?? null)];
  return groups.map(([name, group]) => [name, total(group, figure)]).sort((a, b) => b[1] - a[1]);
}

/** The share of all input that was read from the prompt cache. */
export function hitRatio(rows) {
  const read = total(rows, "cacheReadTokens");
  return read / (read + total(rows, "cacheWriteTokens") + total(rows, "inputTokens"));
}

/** Whether several prompts were large enough to cache, and none was. They have no misses, and pay the most. */
export function cachesNothing({ requests, turns = requests, errors, inputTokens, cacheReadTokens, cacheWriteTokens }) {
  const answered = turns - errors;
  return !cacheReadTokens && !cacheWriteTokens && answered > 1 && inputTokens >= answered * SMALLEST_CACHED;
}
