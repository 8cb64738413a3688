// The pieces that views are made of.

import { fill, h } from "./dom.js";
import { currentRoute, refresh } from "./route.js";

export const heading = (title, note, ...actions) =>
  h("div.heading", h("div", h("h1", title), note && h("p.note", note)), h("div.actions", actions));

export const card = (title, note, content, ...actions) =>
  h("section.card", h("header", h("div", h("h2", title), note && h("p.note", note)), actions), content);

export const stat = (label, value, note) => h("div.card.stat", h("dt", label), h("dd", value), h("dd.note", note));
export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));
export const field = (label, input, hint) => h("label.field", h("span", label), input, hint && h("small", hint));

export const select = (name, options, chosen, attributes = {}) =>
  h(
    "select",
    { name, ...attributes },
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/** Shows a placeholder, then what `render` makes of the promised value, or why there is none. */
export function later(promise, render) {
  const box = h("div.later", h("div.loading", { role: "status", "aria-label": "Loading" }));
  promise
    .then(render)
    .catch((error) => failure(error))
    .then((content) => {
      fill(box, content);
      dispatchEvent(new Event("part-drawn"));
    });
  return box;
}

const failure = (error) =>
  h(
    "div.empty.failure",
    { role: "alert" },
    h("strong", "This could not be loaded"),
    h("p", error.message),
    h("button", { onclick: refresh }, "Try again"),
  );

/** A listener that ignores its button while `work` runs, and puts any error's words in `alert`. */
export const attempt = (alert, work) => async (event) => {
  event.preventDefault();
  const button = event.submitter ?? event.currentTarget;
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true"; // a button that is really disabled loses the focus
  fill(alert);
  try {
    await work(event);
  } catch (error) {
    fill(alert, error.message).scrollIntoView({ block: "nearest" });
  }
  button.ariaDisabled = null;
};

/** Says something that outlasts its dialog. It stays until it is dismissed or replaced. */
export function notice(text) {
  const box = document.querySelector("#notices");
  fill(box, h("div.card", h("p", text), h("button.quiet", { onclick: () => fill(box) }, "Dismiss")));
}

export const alertLine = () => h("p.alert", { role: "alert" });

/** Links that choose one of a few settings. Each option is `[label, href, isChosen]`. */
export const tabs = (label, options) =>
  h(
    "div.tabs",
    { role: "group", "aria-label": label },
    options.map(([text, href, isChosen]) => h("a", { href, "aria-current": isChosen && "true" }, text)),
  );

/**
 * Each column is `[title, cell, classes]`. `.number` aligns it right. On a phone a row is a block of labelled
 * cells, in which `.whole` takes a whole line.
 */
export function table(columns, rows, footer) {
  const line = (row) =>
    h(
      "tr",
      columns.map(([title, cell, classes = ""]) => h(`td${classes}`, { "data-title": title }, cell(row))),
    );
  const titles = columns.map(([title, , classes = ""]) => h(`th${classes}`, { scope: "col" }, title));
  const parts = [h("thead", h("tr", titles)), h("tbody", rows.map(line)), footer && h("tfoot", line(footer))];
  return h("div.scroll", h("table", parts));
}

export const meter = (share, tone = "good") =>
  h(`div.meter.${tone}`, h("div", { style: { width: `${Math.min(share, 1) * 100}%` } }));

/** Bars, longest first. Each item is `{label, value, note}`. */
export function ranking(items, format, tone) {
  const sorted = items.toSorted((a, b) => b.value - a.value);
  const line = ({ label, value, note }) =>
    h(
      "li",
      h("span.name", label),
      h("b", format(value)),
      meter(value / sorted[0].value || 0, tone),
      note && h("small", note),
    );
  return firstFew(h("ul.ranking"), sorted, line, 6);
}

const lengths = new Map(); // of the lists that the reader made longer, so that Back finds them as they were left

/** Fills `list` a few items at a time, so that thousands cost nothing until they are asked for. */
export function firstFew(list, items, render, count) {
  const more = h("button.quiet.more", { onclick: () => (show(100), lengths.set(name, list.children.length)) });
  function show(further) {
    const shown = list.children.length;
    list.append(...items.slice(shown, shown + further).map(render));
    const left = items.length - list.children.length;
    fill(more, `Show ${Math.min(left, 100)} more`).hidden = !left;
  }
  show(count);
  const name = `${currentRoute().view} ${list.querySelector(".name, h3")?.textContent}`;
  if (lengths.has(name)) show(Math.max(lengths.get(name) - count, 0));
  return [list, more];
}

export function dialog(title, ...content) {
  const box = h("dialog", { "aria-label": title, onclose: () => box.remove() }, h("h2", title), content);
  document.body.append(box);
  box.showModal();
  return box;
}

export const closeButton = (label) =>
  h("button", { type: "button", onclick: (event) => event.target.closest("dialog").close() }, label);
