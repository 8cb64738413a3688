// Arithmetic on rows of usage.

const SMALLEST_CACHED = 4096; // every model caches a prompt of this many tokens
const PRICES = { output: 5, write: 1.25, read: 0.1 }; // Claude's usual ones, as multiples of the input price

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

const answered = ({ requests, turns = requests, errors }) => turns - errors;

/** Whether several prompts were large enough to cache, and none was. They have no misses, and pay the most. */
export function cachesNothing(row) {
  const isUncached = !row.cacheReadTokens && !row.cacheWriteTokens && row.costUsd > 0;
  return isUncached && answered(row) > 1 && row.inputTokens >= answered(row) * SMALLEST_CACHED;
}

/** What caching would have saved such a row, if each prompt repeats the last: the first is written, the rest read. */
export function avoidableCost(row) {
  const inputCost = (row.costUsd * row.inputTokens) / (row.inputTokens + PRICES.output * row.outputTokens);
  const cachedShare = (PRICES.write + PRICES.read * (answered(row) - 1)) / answered(row);
  return inputCost * (1 - cachedShare);
}
