// Turns series into an SVG. Colours come from classes, so a change of theme needs no redraw.

import * as format from "./format.js";
import { linearAxis, logAxis, xTicks } from "./scales.js";
import { smoothed, within } from "./series.js";

const [TOP, RIGHT, BOTTOM] = [10, 12, 22];
const CHARACTER_WIDTH = 6.6;
const MOST_DOTS = 30;

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Stacks bars: each gets the `base` that it stands on. */
function stacked(series) {
  const tops = new Map();
  return series.map((one) => {
    const base = one.x.map((x) => tops.get(x) ?? 0);
    one.x.forEach((x, index) => tops.set(x, base[index] + (Number.isFinite(one.y[index]) ? one.y[index] : 0)));
    return { ...one, base };
  });
}

function yAxis(series, { from, to, isBars, isLog, height }) {
  let [low, high] = isBars ? [0, 0] : [Infinity, -Infinity];
  for (const one of series) {
    const inside = within(one, from, to).y;
    const lined = inside.length ? inside : within(one, from, to, 1).y;
    for (const y of isBars ? one.y.map((y, index) => y + one.base[index]) : lined) {
      if (Number.isFinite(y) && (!isLog || y > 0)) [low, high] = [Math.min(low, y), Math.max(high, y)];
    }
  }
  if (low > high) [low, high] = isLog ? [1, 10] : [0, 1];
  return (isLog ? logAxis : linearAxis)(low, high, Math.max(2, Math.floor(height / 38)));
}

/** With as few digits as tell them apart. */
function labelled(ticks, yFormat) {
  for (let digits = 4; ; digits++) {
    const labels = ticks.map((y) => yFormat(Number(y.toPrecision(12)), digits));
    if (new Set(labels).size === labels.length || digits === 12) return labels;
  }
}

/** Where everything goes. `view` has the x range, the size, and the chart's settings. */
export function layOut(series, view) {
  const { from, to, width, height, isBars, isLog, smoothing } = view;
  const trend = (one) => (smoothing && one.smooth !== false ? smoothed(one.means ?? one, smoothing, from, to) : null);
  series = isBars ? stacked(series) : series.map((one) => ({ ...one, trend: trend(one) }));
  const axis = yAxis(series, view);
  const labels = labelled(axis.ticks, view.yFormat);
  const left = 10 + CHARACTER_WIDTH * Math.max(4, ...labels.map((label) => label.length));
  const [right, bottom] = [width - RIGHT, height - BOTTOM];
  return {
    ...view,
    ...{ series, left, right, top: TOP, bottom },
    yTicks: axis.ticks.map((y, index) => ({ y, label: labels[index] })),
    canShow: (y) => Number.isFinite(y) && (!isLog || y > 0),
    across: (x) => left + ((x - from) / (to - from)) * (right - left),
    down: (y) => bottom - Math.max(-10, Math.min(10, axis.share(y))) * (bottom - TOP),
    xAt: (pixel) => from + Math.max(0, Math.min(1, (pixel - left) / (right - left))) * (to - from),
  };
}

function axes({ from, to, xKind, width, left, right, bottom, yTicks, across, down }) {
  const { ticks, gap } = xTicks(from, to, xKind, Math.max(2, (right - left) / 70));
  const rows = yTicks.flatMap(({ y, label }) => [
    svg("path", { class: "chart-grid", d: `M${left},${Math.round(down(y)) + 0.5}H${right}` }),
    svg("text", { x: left - 6, y: down(y) + 4, "text-anchor": "end" }, label),
  ]);
  const columns = ticks.flatMap((x) => {
    const label = format.tick(x, xKind, gap);
    const middle = Math.min(across(x), width - (label.length * CHARACTER_WIDTH) / 2);
    return [
      svg("path", { class: "chart-grid", d: `M${Math.round(across(x)) + 0.5},${bottom}v4` }),
      svg("text", { x: middle, y: bottom + 17, "text-anchor": "middle" }, label),
    ];
  });
  return [...rows, ...columns, svg("path", { class: "chart-grid", d: `M${left},${bottom + 0.5}H${right}` })];
}

function path(line, { from, to, canShow, across, down }, kind) {
  const { x, y } = within(line, from, to, 1);
  const move = (index) => (canShow(y[index - 1]) ? "L" : "M");
  const steps = x.map((at, index) =>
    canShow(y[index]) ? `${move(index)}${across(at).toFixed(1)},${down(y[index]).toFixed(1)}` : "",
  );
  return svg("path", { class: kind, d: steps.join("") });
}

function line(one, layout) {
  const { from, to, canShow, across, down, top, bottom } = layout;
  const marks = [path(one, layout, one.trend ? "chart-raw chart-faint" : "chart-raw")];
  const { x, y } = within(one, from, to);
  x.forEach((at, index) => {
    const isAlone = !canShow(y[index - 1]) && !canShow(y[index + 1]);
    if (!Number.isFinite(y[index])) {
      const [edge, inward] = y[index] === -Infinity ? [bottom, -7] : [top, 7];
      marks.push(svg("path", { class: "chart-fault", d: `M${across(at) - 4},${edge}h8l-4,${inward}z` }));
    } else if (canShow(y[index]) && (isAlone || x.length <= MOST_DOTS || at === one.x.at(-1))) {
      marks.push(svg("circle", { cx: across(at), cy: down(y[index]), r: isAlone ? 3.5 : 2.25 }));
    }
  });
  return marks;
}

function bars(one, { across, down, from, barWidth }) {
  const width = Math.max(1, Math.min(48, (across(from + barWidth) - across(from)) * 0.75));
  return one.x.flatMap((x, index) => {
    if (!Number.isFinite(one.y[index]) || one.y[index] === 0) return [];
    const ends = [down(one.base[index]), down(one.base[index] + one.y[index])];
    const height = Math.max(1, Math.abs(ends[0] - ends[1]));
    return svg("rect", { x: across(x) - width / 2, y: Math.max(...ends) - height, width, height });
  });
}

export function draw(layout) {
  const { width, height, left, right, bottom } = layout;
  const groups = layout.series.map((one) =>
    svg("g", { class: one.look, "data-points": one.x.length }, ...(layout.isBars ? bars : line)(one, layout)),
  );
  // Above every faint line, and not just their own.
  for (const { look, trend } of layout.series) {
    if (trend) groups.push(svg("g", { class: look }, path(trend, layout, "chart-trend")));
  }
  // An inner SVG clips, and leaves room for the dots at its edges.
  const box = { x: left - 4, y: 0, width: right - left + 8, height: bottom + 4 };
  const clipped = svg("svg", { ...box, viewBox: Object.values(box).join(" ") }, ...groups);
  return svg("svg", { width, height, "aria-hidden": "true" }, ...axes(layout), clipped);
}
