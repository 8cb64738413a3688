// What keeping caches warm and adding markers saved, what more they could, and whom they cost money.

import { isDeveloper } from "../api.js";
import { h } from "../dom.js";
import { usd } from "../format.js";
import { card } from "../parts.js";
import { total, totalsBy } from "../sums.js";

const LEVERS = {
  "keep-warm": { name: "keeping caches warm", setting: "keep_warm" },
  markers: { name: "adding cache markers", setting: "add_markers" },
};
const [HALF_A_CENT, MOST_NAMED] = [0.005, 8];
const net = (row) => row.savedUsd + row.couldSaveUsd;

export function savings({ rows, losingKeys = [] }, behind) {
  if (!rows.some((row) => row.savedUsd || row.couldSaveUsd) && !losingKeys.length) return null;
  const saved = total(rows, "savedUsd");
  const levers = [...Map.groupBy(rows, (row) => row.lever)].map(([lever, own]) => ({ ...LEVERS[lever], own }));
  const gains = levers.filter(({ own }) => total(own, "couldSaveUsd") >= HALF_A_CENT);
  const done =
    saved < 0 ? ["Seamline's cache settings lost ", h("b", usd(-saved))] : ["Seamline saved ", h("b", usd(saved))];
  const more = gains.map(({ name, setting, own }, index) => [
    index ? ", and " : ", and could have saved ",
    [h("b", usd(total(own, "couldSaveUsd"))), ` more by ${name}, with `, h("code.word", `${setting} = "on"`)],
  ]);
  const place = gains.length > 0 && [" under ", h("code", "[cache]"), " in the config"];
  const paused = losingKeys.map((key) => key || "callers with no key").join(", ");
  return card("Cache savings", "Net of what renewals and cache writes cost", [
    h("p", done, " in this period", more, place, "."),
    levers.map((lever) => losers(lever, behind)),
    paused && h("p.note.below", `Keeping warm is paused for ${paused}, since it has not paid in the last seven days.`),
  ]);
}

function losers({ name, setting, own }, behind) {
  const losing = totalsBy(own, "key", net).filter(([, amount]) => amount <= -HALF_A_CENT);
  if (!losing.length) return null;
  const isLost = (key) => own.some((row) => row.key === key && row.savedUsd < 0);
  const named = losing
    .toReversed()
    .slice(0, MOST_NAMED)
    .map(([key, amount], index) => [
      index > 0 && ", ",
      behind({ key: key ?? "" }, key ?? "A caller with no key"),
      ` ${isLost(key) ? "lost" : "would lose"} ${usd(-amount)}`,
    ]);
  const rest = losing.length > MOST_NAMED && `, as would ${losing.length - MOST_NAMED} more keys,`;
  const remedy = [
    "If that lasts, ",
    isDeveloper() ? "an admin can set " : "set ",
    h("code.word", `${setting} = "observe"`),
    " on such a key.",
  ];
  return h("p.below", named, rest, ` by ${name}. `, remedy);
}
