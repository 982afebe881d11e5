// One chart of lines or stacked bars.

import { element } from "../dom.js";
import { drawCursor } from "./cursor.js";
import { draw, layOut } from "./drawing.js";
import * as format from "./format.js";
import { followKeys, followPointer } from "./gestures.js";
import { Link } from "./link.js";

const COLOURS = 8;
const KEYS = "Arrow keys read values, plus and minus zoom, and Escape resets.";

/** The classes that colour the nth series. When the colours run out they come again, dashed. */
export function look(index, isDashed = index >= COLOURS) {
  return `chart-series-${(index % COLOURS) + 1}${isDashed ? " chart-dashed" : ""}`;
}

export class Chart {
  /** Where things were last drawn, or null while there is nothing to draw. */
  layout = null;
  #series = null;
  #hidden = new Set();
  #isLog = false;
  #isDue = false;
  #options;
  #parts;
  #sizes = new ResizeObserver(() => this.redraw());

  /**
   * `xKind` is "step", or "time" or "day" for Unix seconds. `kind` is "line" or "bars". `controls: false` leaves out
   * zoom, smoothing and log scale. Charts that are given one `link` share a cursor, a zoom and a smoothing.
   */
  constructor(container, options) {
    this.#options = { xKind: "step", yFormat: format.number, controls: true, empty: "Nothing yet.", ...options };
    const { title, xLabel, kind, controls, link, onZoom } = this.#options;
    this.link = link ?? new Link({ onZoom });
    this.canZoom = controls && kind !== "bars";

    const button = (text, label) => element("button", { type: "button", "aria-label": `${label}: ${title}` }, text);
    const [log, reset] = [button("Log", "Log scale"), button("Reset zoom", "Reset zoom")];
    const [picture, overlay] = [element("div", {}), element("div", { class: "chart-overlay", "aria-hidden": "true" })];
    const plot = element("div", { class: "chart-plot", tabindex: 0, role: "group" }, picture, overlay);
    const [latest, legend, remark] = ["latest", "legend", "remark"].map((part) => element("div", { class: `chart-${part}` }));
    const spoken = element("div", { class: "unseen", "aria-live": "polite" });
    const tools = this.canZoom ? [reset, link ? "" : this.link.smoothingControl(), log] : [];
    const head = element("figcaption", {}, element("span", { class: "chart-title" }, title), latest, ...tools);
    const foot = element("div", { class: "chart-foot" }, legend, element("span", {}, xLabel ?? ""));
    this.element = container.appendChild(element("figure", { class: "chart" }, head, plot, foot, remark, spoken));
    this.#parts = { reset, plot, picture, overlay, latest, legend, remark };

    log.ariaPressed = "false";
    log.addEventListener("click", () => {
      this.#isLog = !this.#isLog;
      log.ariaPressed = String(this.#isLog);
      this.redraw();
    });
    reset.hidden = true;
    reset.addEventListener("click", () => {
      plot.focus();
      this.link.zoom(null);
    });
    followPointer(plot, this);
    followKeys(plot, this, spoken);
    this.link.charts.add(this);
    this.#sizes.observe(plot);
  }

  /**
   * Each series is `{ name, x, y }`, in order of x; y may hold NaN and infinities. Optionally it has a `look`, the
   * `means` to smooth in its place, or `smooth: false`.
   */
  set(series) {
    this.#series = series.map((one, index) => ({ look: look(index), ...one }));
    this.#fillLegend();
    this.redraw();
  }

  remove() {
    this.#sizes.disconnect();
    this.link.charts.delete(this);
    this.element.remove();
  }

  /** The least and greatest x. */
  get extent() {
    const ends = this.#series.flatMap(({ x }) => (x.length ? [x[0], x.at(-1)] : []));
    return [Math.min(...ends), Math.max(...ends)];
  }

  redraw() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      this.#draw();
    });
  }

  showCursor() {
    const { cursor, pointedAt } = this.link;
    this.#parts.overlay.replaceChildren(...(this.layout ? drawCursor(this.layout, cursor, pointedAt === this) : []));
  }

  #draw() {
    const { title, xKind, yFormat, kind, empty } = this.#options;
    const { reset, plot, picture, latest, remark } = this.#parts;
    const { clientWidth: width, clientHeight: height } = plot;
    reset.hidden = !this.link.range;
    if (!width) return;
    const shown = (this.#series ?? []).filter((one) => one.x.length && !this.#hidden.has(one.look + one.name));
    const last = ({ y }) => (Number.isFinite(y.at(-1)) ? yFormat(y.at(-1)) : format.number(y.at(-1)));
    if (shown.length) {
      const [isBars, barWidth] = [kind === "bars", xKind === "day" ? format.DAY : 1];
      const [first, final] = this.extent;
      const room = isBars ? barWidth / 2 : first === final ? barWidth : 0;
      const [from, to] = this.link.range ?? [first - room, final + room];
      const settings = { xKind, yFormat, isBars, barWidth, isLog: this.#isLog, smoothing: this.link.smoothing };
      this.layout = layOut(shown, { from, to, width, height, ...settings });
      picture.replaceChildren(draw(this.layout));
      const ends = shown.slice(0, COLOURS).map((one) => `${one.name} ends at ${last(one)}`);
      const span = [first, final].map((x) => format.position(x, xKind)).join(" to ");
      plot.ariaLabel = `Chart: ${title}, ${span}. ${ends.join("; ")}. ${KEYS}`;
    } else {
      const why = !this.#series ? "Loading…" : this.#hidden.size ? "Every series is hidden." : empty;
      this.layout = null;
      picture.replaceChildren(element("p", { class: "chart-empty" }, why));
      plot.ariaLabel = `Chart: ${title}`;
    }
    latest.textContent = this.#series?.length === 1 && shown.length && kind !== "bars" ? last(shown[0]) : "";
    remark.textContent = this.#remark(shown);
    this.showCursor();
  }

  /** Says what the lines cannot show. */
  #remark(shown) {
    const remarks = shown.flatMap(({ name, x, y }) => {
      const index = y.findIndex((value) => !Number.isFinite(value));
      const place = index >= 0 && format.position(x[index], this.#options.xKind).replace("Step", "step");
      return place ? `${name} is ${format.number(y[index])} at ${place}.` : [];
    });
    if (this.#isLog && shown.some(({ y }) => y.some((value) => value <= 0))) {
      remarks.push("A log scale leaves out zero and below.");
    }
    return remarks.join(" ");
  }

  #fillLegend() {
    const { legend } = this.#parts;
    const series = this.#series.length > 1 ? this.#series : [];
    const keys = series.map((one) => one.look + one.name);
    // Kept while it is the same, or new data would take the focus from it.
    if (legend.dataset.keys === keys.join()) return;
    legend.dataset.keys = keys.join();
    this.#hidden = new Set(keys.filter((key) => this.#hidden.has(key)));
    const toggle = (one, key) => {
      const swatch = element("span", { class: `chart-swatch ${one.look}` });
      const button = element("button", { type: "button" }, swatch, element("span", { class: "chart-name" }, one.name));
      button.ariaPressed = String(!this.#hidden.has(key));
      button.addEventListener("click", () => {
        if (!this.#hidden.delete(key)) this.#hidden.add(key);
        button.ariaPressed = String(!this.#hidden.has(key));
        this.redraw();
      });
      return button;
    };
    legend.replaceChildren(...series.map((one, index) => toggle(one, keys[index])));
  }
}
