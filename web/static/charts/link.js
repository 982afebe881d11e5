// What charts with one x axis share: the cursor, the zoom and the smoothing.

import { element } from "../dom.js";

// Steps and seconds have nothing finer to show.
const NARROWEST = 2;

export class Link {
  charts = new Set();
  cursor = null;
  pointedAt = null;
  range = null;

  /** `onZoom(from, to)` gets two nulls when the zoom is reset. */
  constructor({ smoothing = 0, onZoom } = {}) {
    this.smoothing = smoothing;
    this.onZoom = onZoom;
  }

  point(x, chart = null) {
    if (x === this.cursor && chart === this.pointedAt) return;
    [this.cursor, this.pointedAt] = [x, chart];
    for (const one of this.charts) one.showCursor();
  }

  zoom(range) {
    if (range) {
      const lack = Math.max(0, NARROWEST - (range[1] - range[0])) / 2;
      range = [range[0] - lack, range[1] + lack];
    }
    this.range = range;
    this.#redraw();
    this.onZoom?.(...(range ?? [null, null]));
  }

  smoothingControl() {
    const slider = element("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: this.smoothing });
    const shown = element("span", { "aria-hidden": "true" }, this.smoothing.toFixed(2));
    slider.addEventListener("input", () => {
      this.smoothing = slider.valueAsNumber;
      shown.textContent = this.smoothing.toFixed(2);
      this.#redraw();
    });
    return element("label", { class: "chart-smoothing" }, "Smoothing", slider, shown);
  }

  #redraw() {
    for (const chart of this.charts) chart.redraw();
  }
}
