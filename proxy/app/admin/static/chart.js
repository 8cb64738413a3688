// Stacked bars in SVG. A series is one path however many bars it has, so thousands of turns draw at once.

import { fill, h, svg } from "./dom.js";

const [RIGHT, MARK_ROW, AXIS_ROW, LANE_ROW, LETTER_WIDTH] = [8, 14, 26, 26, 7];
const [WIDEST_BAR, LABEL_WIDTH, SNAP_DISTANCE] = [36, 84, 5];
const SHAPES = {
  error: "m-4.5 -3l1.5 -1.5l3 3l3 -3l1.5 1.5l-3 3l3 3l-1.5 1.5l-3 -3l-3 3l-1.5 -1.5l3 -3z",
  miss: "m0 -5.5l5.5 5.5l-5.5 5.5l-5.5 -5.5z",
  failover: "m-4 -5l9 5l-9 5z",
  heal: "m-1.5 -5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5v-3h3.5z",
  repair: "m-3.5 0a3.5 3.5 0 1 1 7 0a3.5 3.5 0 1 1 -7 0z",
  renewal: "m-5 0a5 5 0 1 1 10 0a5 5 0 1 1 -10 0zm2 0a3 3 0 1 0 6 0a3 3 0 1 0 -6 0z",
};

export const markIcon = (kind) =>
  svg(`svg.icon.${kind}`, { viewBox: "-7 -7 14 14", "aria-hidden": "true" }, svg("path", { d: `M0 0${SHAPES[kind]}` }));

function painted(element, { tone, colour }) {
  if (tone) element.classList.add(tone);
  else element.style.setProperty("--tone", colour);
  return element;
}

const swatch = (series) => painted(h("i.swatch"), series);

/**
 * series: `{name, values}` with a `tone` or a `colour`, from the bottom up.
 * marks: `{name, kind, bars}`, a row each above the plot.
 * lanes: `{name, bars}`, a row each below it. `title(bar)` and `notes(bar)` go in the tooltip. With `onPick`, a click
 * or an arrow key chooses a bar, and so does the returned element's `pick(bar)`.
 */
export function stackedBars(options) {
  const chart = { marks: [], lanes: [], notes: () => [], height: 220, ...options };
  const { series, marks, onPick } = chart;
  const count = series[0].values.length;
  const [picture, tooltip] = [
    svg("svg", { "aria-hidden": "true" }),
    h("div.tooltip", { role: "status", hidden: true }),
  ];
  const [hovered, picked] = [svg("rect.hovered"), svg("rect.picked")];
  let scale;
  let current = count - 1;
  let isPicked = false;

  function cover(band, bar) {
    const width = Math.max(scale.step, 3);
    const box = { x: scale.x(bar) - width / 2, width, height: scale.height };
    for (const [name, value] of Object.entries(box)) band.setAttribute(name, value);
  }
  function point(bar) {
    cover(hovered, bar);
    fill(tooltip, describe(chart, bar)).hidden = false;
    const [x, width] = [scale.x(bar), tooltip.offsetWidth];
    const gap = Math.min(scale.step, WIDEST_BAR) / 2 + 10;
    tooltip.style.left = `${Math.max(0, x + gap + width < scale.width ? x + gap : x - gap - width)}px`;
  }
  function leave() {
    hovered.removeAttribute("width");
    tooltip.hidden = true;
  }
  function pick(bar) {
    [current, isPicked] = [bar, true];
    if (onPick && scale) cover(picked, bar);
    onPick?.(bar);
  }
  function onkeydown(event) {
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -25, PageDown: 25, Home: -count, End: count };
    if (event.key === "Escape") leave();
    if (!Object.hasOwn(moves, event.key) || event.altKey) return;
    event.preventDefault();
    pick(clamp(current + moves[event.key], count));
    point(current);
  }
  const under = (event) => barAt(event.clientX - plot.getBoundingClientRect().left, scale, marks);
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "group",
      "aria-label": `${chart.label}. The arrow keys move from bar to bar.`,
      onpointermove: (event) => point(under(event)),
      onclick: (event) => (pick(under(event)), point(current)),
      onpointerleave: (event) => event.pointerType === "mouse" && leave(), // a finger leaves as soon as it has tapped
      onblur: leave,
      onkeydown,
    },
    picture,
    tooltip,
  );
  new ResizeObserver(() => {
    if (!plot.clientWidth || plot.clientWidth === scale?.width) return;
    scale = measure(chart, count, plot.clientWidth);
    // Growing inside an observer's callback is an error in browsers, so the height was set beforehand.
    fill(picture, hovered, picked, axes(chart, scale), bars(chart, scale), rows(chart, scale));
    if (onPick && isPicked) cover(picked, current);
  }).observe(plot);
  picture.setAttribute("height", measure(chart, count, 0).height);
  return Object.assign(h("div.chart", legend(chart), plot), { pick });
}

const clamp = (bar, count) => Math.max(0, Math.min(count - 1, bar));

/** Where bars are thinner than a pointer can aim, a marked one nearby is the one that was meant. */
function barAt(x, scale, marks) {
  const distance = (bar) => Math.abs(scale.x(bar) - x);
  for (const { bars } of marks) {
    const near = bars.filter((bar) => distance(bar) <= SNAP_DISTANCE);
    if (near.length) return near.sort((a, b) => distance(a) - distance(b))[0];
  }
  return clamp(Math.floor((x - scale.left) / scale.step), scale.count);
}

function measure({ series, marks, lanes, height, axisFormat }, count, width) {
  const tallest = series[0].values.reduce((most, _, bar) => Math.max(most, stackAt(series, bar)), 0) || 5;
  const magnitude = 10 ** Math.floor(Math.log10(tallest / 4));
  const tick = [1, 2, 2.5, 5, 10].find((size) => size * magnitude * 5 >= tallest) * magnitude;
  const ticks = Array.from({ length: Math.ceil(tallest / tick) + 1 }, (_, index) => index * tick);
  const floor = marks.length * MARK_ROW + 12 + height;
  const left = 12 + LETTER_WIDTH * Math.max(...ticks.map((value) => axisFormat(value).length));
  const step = Math.min((width - left - RIGHT) / count, LABEL_WIDTH * 2);
  return {
    ...{ count, width, left, step, ticks, floor },
    height: floor + AXIS_ROW + lanes.length * LANE_ROW,
    x: (bar) => left + (bar + 0.5) * step,
    y: (value) => floor - (value / ticks.at(-1)) * height,
  };
}

const stackAt = (series, bar) => series.reduce((sum, { values }) => sum + values[bar], 0);

function axes({ axisFormat, barLabel }, { count, width, left, step, ticks, floor, x, y }) {
  const lines = ticks.map((value) => [
    svg("line.grid", { x1: left, x2: width - RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, axisFormat(value)),
  ]);
  const labels = [];
  for (let bar = 0; bar < count; bar += Math.ceil(LABEL_WIDTH / step)) {
    const half = (barLabel(bar).length * LETTER_WIDTH) / 2;
    if (bar && x(bar) + half > width) break;
    const middle = Math.max(half, Math.min(x(bar), width - half));
    labels.push(svg("text", { x: middle, y: floor + 17, "text-anchor": "middle" }, barLabel(bar)));
  }
  return [lines, labels];
}

function bars({ series }, { count, step, x, y }) {
  const width = step < 4 ? step : Math.min(step * 0.74, WIDEST_BAR);
  const below = new Array(count).fill(0);
  return series.map((one) => {
    const boxes = one.values.map((value, bar) => {
      const bottom = y(below[bar]);
      below[bar] += value;
      return value ? `M${x(bar) - width / 2} ${bottom}V${y(below[bar])}h${width}V${bottom}z` : "";
    });
    return painted(svg("path", { d: boxes.join("") }), one);
  });
}

function rows({ marks, lanes }, { step, floor, width, left, x }) {
  const above = marks.map(({ kind, bars }, row) => {
    const shapes = bars.map((bar) => `M${x(bar)} ${(row + 0.6) * MARK_ROW}${SHAPES[kind]}`);
    return svg(`path.mark.${kind}`, { d: shapes.join("") });
  });
  const below = lanes.map(({ name, bars }, row) => {
    const y = floor + AXIS_ROW + (row + 0.75) * LANE_ROW;
    const length = Math.max(step, 2);
    return [
      svg("text", { x: left, y: y - 7 }, shortened(name, (width - left) / LETTER_WIDTH)),
      svg("line.grid", { x1: left, x2: width - RIGHT, y1: y, y2: y }),
      svg("path.lane", { d: bars.map((bar) => `M${x(bar) - length / 2} ${y - 3}h${length}v6h${-length}z`).join("") }),
    ];
  });
  return [above, below];
}

/** Names often differ only at their end, so the middle is what goes. */
function shortened(name, room) {
  const half = Math.floor(room / 2) - 1;
  return name.length <= room ? name : `${name.slice(0, half)}…${name.slice(-half)}`;
}

const legend = ({ series, marks }) =>
  h(
    "ul.legend",
    series.map((one) => h("li", swatch(one), h("span.name", one.name))),
    marks.map(({ name, kind }) => h("li", markIcon(kind), name)),
  );

function describe({ series, title, notes, format }, bar) {
  const line = (icon, name, value) => h("div", icon, h("span.name", name), value && h("b", value));
  const shown = series.filter(({ values }) => values[bar]).reverse();
  return [
    h("strong", title(bar)),
    shown.map((one) => line(swatch(one), one.name, format(one.values[bar]))),
    shown.length !== 1 && line(null, "Total", format(stackAt(series, bar))),
    notes(bar).map(({ kind, title }) => line(markIcon(kind), title)),
  ];
}
