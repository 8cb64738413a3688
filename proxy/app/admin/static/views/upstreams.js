// How the upstreams fared: repairs, the Advisor's decisions, failovers, and each target now.

import { get, glossary } from "../api.js";
import { h } from "../dom.js";
import { reasonFinding } from "../findings.js";
import { duration, plural, whole } from "../format.js";
import { badge, card, empty, firstFew, later, meter, ranking } from "../parts.js";

const [LOW_HEADROOM, NO_HEADROOM] = [0.5, 0.1];

export function upstreamCards(span, behind) {
  const events = Promise.all([get("events", span), glossary()]);
  const part = (render) => later(events, (found) => render(...found, behind));
  return [
    card("Repairs and heals", "Each one made, so a request may count twice", part(repairs)),
    h(
      "div.stack",
      card("Failovers", "By the provider that was given up", part(failovers)),
      card("The Advisor", "Decisions, one for each target tried", part(decisions)),
    ),
    card("Targets", "Now, as the worker that answered sees them", later(get("targets"), targets)),
  ];
}

function reasonItem(code, value, sentences, behind) {
  const { title, what } = reasonFinding(code, sentences);
  return { label: h("span", { title: what }, behind({ reason: code }, title)), value };
}

function repairs(events, sentences, behind) {
  const codes = [
    ...events.repairs.map(({ rule, applied, count }) => [applied ? rule : `observed:${rule}`, count]),
    ...events.heals.map(({ cause, outcome, count }) => [
      `${outcome === "healed" ? "healed" : "heal-failed"}-${cause}`,
      count,
    ]),
  ];
  const items = codes.map(([code, count]) => reasonItem(code, count, sentences, behind));
  return items.length ? ranking(items, whole, "repair") : empty("No repairs", "No transcript was mended.");
}

function decisions({ advisorDecisions }, sentences, behind) {
  const items = advisorDecisions.map(({ decision, count }) => reasonItem(decision, count, sentences, behind));
  return items.length ? ranking(items, whole, "heal") : empty("No decisions", "None was counted in this period.");
}

function failovers(events, _, behind) {
  const items = [...Map.groupBy(events.failovers, ({ provider }) => provider)].map(([provider, causes]) => ({
    label: behind({ failover: provider }, provider),
    value: causes.reduce((sum, { count }) => sum + count, 0),
    note: causes.map(({ cause, count }) => `${cause} ${whole(count)}`).join(" · "),
  }));
  return items.length ? ranking(items, whole, "failover") : empty("No failovers", "No request needed a second target.");
}

function targets({ targets: all }) {
  if (!all.length) return empty("No targets yet", "A model shows here once it is in a combo, or its limits are known.");
  const urgency = (target) => (target.waiting?.length ? Infinity : target.coolingSeconds);
  const sorted = all.toSorted((a, b) => urgency(b) - urgency(a) || 0);
  return firstFew(h("ul.ranking"), sorted, targetLine, 6);
}

function targetLine({ name, combos = [], coolingSeconds, headroom = {}, waiting = [] }) {
  const waiters = waiting.reduce((sum, { requests }) => sum + requests, 0);
  const cooling = coolingSeconds > 0 && badge("warn", `Cooling, ${duration(coolingSeconds * 1000)}`);
  const tone = (left) => (left < NO_HEADROOM ? "error" : left < LOW_HEADROOM ? "warn" : "good");
  const waiter = ({ key, priority, requests }) =>
    `${key || "no key"} (${whole(requests)}${priority === "low" ? ", low priority" : ""})`;
  return h(
    "li",
    h("span.name", name),
    h("span", waiters ? badge("warn", `${whole(waiters)} waiting`) : cooling || badge("good", "Ready")),
    combos.length > 0 && h("small", `In ${combos.length > 3 ? plural(combos.length, "combo") : combos.join(", ")}`),
    Object.entries(headroom).map(([limit, left]) => [
      h("small", `${Math.round(left * 100)}% of ${limit.replaceAll("-", " ")} left`),
      meter(left, tone(left)),
    ]),
    waiters > 0 && h("small", `Waiting: ${waiting.map(waiter).join(", ")}`),
  );
}
