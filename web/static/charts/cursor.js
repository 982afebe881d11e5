// The cursor over a chart: a line, a dot on each series, and their values.

import { element } from "../dom.js";
import { svg } from "./drawing.js";
import * as format from "./format.js";
import { nearest, within } from "./series.js";

const MOST_ROWS = 10;
const REACH_PIXELS = 5;

/** The x of the point that is meant. Among those within reach it goes by height, so a spike is easy to catch. */
export function snap(layout, pixelX, pixelY) {
  let best = { x: null, distance: Infinity };
  for (const one of layout.series) {
    const { x, y } = within(one, layout.xAt(pixelX - REACH_PIXELS), layout.xAt(pixelX + REACH_PIXELS), 1);
    x.forEach((at, index) => {
      const up = layout.canShow(y[index]) ? layout.down(y[index]) : layout.top;
      const aside = Math.abs(layout.across(at) - pixelX);
      const distance = aside <= REACH_PIXELS ? aside + Math.abs(up - pixelY) : aside + layout.height * 2;
      if (distance < best.distance && at >= layout.from && at <= layout.to) best = { x: at, distance };
    });
  }
  return best.x;
}

/** Each series' point nearest to `x`. */
function readings(layout, x) {
  return layout.series.flatMap((one) => {
    const index = nearest(one.x, x);
    const [at, y] = [one.x[index], one.y[index]];
    if (!(at >= layout.from && at <= layout.to) || (layout.isBars && at !== x)) return [];
    const trend = one.trend?.y[nearest(one.trend.x, at)];
    const notes = [
      Number.isFinite(trend) && Number.isFinite(y) && `smoothed ${layout.yFormat(trend)}`,
      Math.abs(layout.across(at) - layout.across(x)) > REACH_PIXELS && format.position(at, layout.xKind),
    ];
    const text = Number.isFinite(y) ? layout.yFormat(y) : format.number(y);
    return { one, at, y, text, note: notes.filter(Boolean).join(" · ") };
  });
}

export function describe(layout, x) {
  const values = readings(layout, x).map(({ one, text }) => `${one.name} ${text}`);
  return `${format.position(x, layout.xKind)}: ${values.join(", ")}`;
}

/** The elements to lay over the plot. Charts that only follow another's cursor say less. */
export function drawCursor(layout, x, isPointedAt) {
  const found = x === null || x < layout.from || x > layout.to ? [] : readings(layout, x);
  if (!found.length) return [];
  const pixel = layout.across(x);
  const dots = found
    .filter(({ y }) => !layout.isBars && layout.canShow(y))
    .map(({ one, at, y }) => svg("circle", { class: one.look, cx: layout.across(at), cy: layout.down(y), r: 4 }));
  const rule = svg("path", { class: "chart-rule", d: `M${pixel},${layout.top}V${layout.bottom}` });
  if (found.length > MOST_ROWS) found.sort((a, b) => b.y - a.y);
  const rows = found.slice(0, MOST_ROWS).map(({ one, text, note }) =>
    element(
      "div",
      {},
      element("span", { class: `chart-swatch ${one.look}` }),
      element("b", {}, text),
      element("span", { class: "chart-name" }, layout.series.length > 1 ? one.name : ""),
      element("span", { class: "chart-note" }, isPointedAt ? note : ""),
    ),
  );
  if (found.length > MOST_ROWS) rows.push(element("div", {}, `and ${found.length - MOST_ROWS} more`));
  const tip = element("div", { class: "chart-tip" }, element("div", {}, format.position(x, layout.xKind)), ...rows);
  const isOnTheLeft = pixel > layout.width / 2;
  tip.style[isOnTheLeft ? "right" : "left"] = `${(isOnTheLeft ? layout.width - pixel : pixel) + 10}px`;
  tip.style.maxWidth = `${(isOnTheLeft ? pixel : layout.width - pixel) - 10}px`;
  return [svg("svg", { width: layout.width, height: layout.height }, rule, ...dots), tip];
}
