// Arithmetic on rows of usage.

export const total = (rows, field) => rows.reduce((sum, row) => sum + (row[field] ?? 0), 0);

/** `[name, sum]` for each value of `by`, largest first. */
export function totalsBy(rows, by, field) {
  const groups = [...Map.groupBy(rows, (row) => row[by] ?? null)];
  return groups.map(([name, group]) => [name, total(group, field)]).sort((a, b) => b[1] - a[1]);
}

/** The share of all input that was read from the prompt cache. */
export function hitRatio(rows) {
  const read = total(rows, "cacheReadTokens");
  return read / (read + total(rows, "cacheWriteTokens") + total(rows, "inputTokens"));
}
