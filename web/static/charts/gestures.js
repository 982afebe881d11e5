// What the pointer, a finger and the keyboard do to a chart.

import { element } from "../dom.js";
import { describe, snap } from "./cursor.js";
import { bisect, within } from "./series.js";

const LEAST_DRAG_PIXELS = 8;

export function followPointer(plot, chart) {
  const selection = plot.appendChild(element("div", { class: "chart-selection", hidden: "" }));
  const place = (event) => {
    const box = plot.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  };
  const point = (event) => chart.layout && chart.link.point(snap(chart.layout, ...place(event)), chart);
  let start = null;
  const dragged = (event) => {
    if (start === null || !chart.layout || Math.abs(place(event)[0] - start) < LEAST_DRAG_PIXELS) return null;
    return [start, place(event)[0]].sort((a, b) => a - b).map(chart.layout.xAt);
  };
  const release = () => {
    start = null;
    selection.hidden = true;
  };

  plot.addEventListener("pointerdown", (event) => {
    point(event);
    if (event.button !== 0 || !chart.canZoom) return;
    [start] = place(event);
    plot.setPointerCapture(event.pointerId);
  });
  plot.addEventListener("pointermove", (event) => {
    point(event);
    const ends = dragged(event)?.map(chart.layout.across);
    selection.hidden = !ends;
    if (ends) Object.assign(selection.style, { left: `${ends[0]}px`, width: `${ends[1] - ends[0]}px` });
  });
  plot.addEventListener("pointerup", (event) => {
    const range = dragged(event);
    release();
    if (range) chart.link.zoom(range);
  });
  plot.addEventListener("pointercancel", () => {
    release();
    chart.link.point(null);
  });
  // A finger leaves as soon as it has tapped, and its values should stay.
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || chart.link.point(null));
  plot.addEventListener("dblclick", () => chart.link.zoom(null));
}

export function followKeys(plot, chart, spoken) {
  plot.addEventListener("blur", () => chart.link.point(null));
  plot.addEventListener("keydown", (event) => {
    const { layout, link } = chart;
    if (!layout || event.ctrlKey || event.metaKey || event.altKey) return;
    const { from, to } = layout;
    const xs = [...new Set(layout.series.flatMap((one) => within(one, from, to).x))].sort((a, b) => a - b);
    const index = link.cursor === null ? xs.length : bisect(xs, link.cursor);
    const stride = event.shiftKey ? Math.ceil(xs.length / 20) : 1;
    const moveTo = (wanted) => {
      if (!xs.length) return;
      link.point(xs[Math.max(0, Math.min(xs.length - 1, wanted))], chart);
      spoken.textContent = describe(layout, link.cursor);
    };
    const scale = (factor) => {
      const centre = link.cursor ?? (from + to) / 2;
      const [first, last] = chart.extent;
      const range = [Math.max(first, centre - (centre - from) * factor), Math.min(last, centre + (to - centre) * factor)];
      if (chart.canZoom) link.zoom(range[0] === first && range[1] === last ? null : range);
    };
    const action = {
      ArrowLeft: () => moveTo(index - stride),
      ArrowRight: () => moveTo(index + stride),
      Home: () => moveTo(0),
      End: () => moveTo(xs.length),
      "+": () => scale(0.5),
      "=": () => scale(0.5),
      "-": () => scale(2),
      Escape: () => (link.range ? link.zoom(null) : link.point(null)),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  });
}
