// A chart for each metric of one job or several, kept up to date.

import { element } from "../dom.js";
import { Chart } from "./chart.js";
import { Feed } from "./feed.js";
import { Link } from "./link.js";
import { systemPanels, trainingPanels } from "./panels.js";

const PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 8000;

/** Charts with one x axis. */
class Group {
  #charts = new Map();
  #isStale = false;

  constructor(jobs, query, panelsOf, chartOptions) {
    Object.assign(this, { feeds: jobs.map((job) => new Feed(job)), query, panelsOf, chartOptions });
    this.grid = element("div", { class: `charts charts-${query.type}` });
  }

  get isEmpty() {
    return this.#charts.size === 0;
  }

  /** One job that cannot be read keeps no other from being drawn. Gives the errors. */
  async update() {
    const updates = this.feeds.map(async (feed) => {
      if (await feed.update(this.query, this.chartOptions.link.range)) this.#isStale = true;
    });
    const results = await Promise.allSettled(updates);
    if (this.#isStale) this.#show(this.panelsOf(this.feeds));
    this.#isStale = false;
    return results.flatMap((result) => result.reason ?? []);
  }

  #show(panels) {
    const identity = ({ key, title }) => JSON.stringify([key, title]);
    const wanted = new Set(panels.map(identity));
    for (const [id, chart] of this.#charts) {
      if (!wanted.has(id) && this.#charts.delete(id)) chart.remove();
    }
    panels.forEach((panel, index) => {
      const { title, yFormat, metric, series } = panel;
      if (!this.#charts.has(identity(panel))) {
        const chart = new Chart(this.grid, { ...this.chartOptions, title, ...(yFormat && { yFormat }) });
        this.grid.insertBefore(chart.element, this.grid.children[index]);
        this.#charts.set(identity(panel), chart);
      }
      const chart = this.#charts.get(identity(panel));
      chart.element.dataset.metric = metric;
      chart.set(series);
    });
  }
}

export class Curves {
  #groups;
  #parts;
  #empty;
  #isWanted = false;
  #isRunning = false;
  #wake = null;

  /** `jobs` are `{ id, name }`. The nodes' readings are shown for a single job only, as their x is the clock. */
  constructor(container, jobs, { empty = "No metrics yet. Curves appear with the first step." } = {}) {
    const onZoom = () => this.#hurry();
    const [steps, times] = [new Link({ smoothing: 0.6, onZoom }), new Link({ onZoom })];
    const training = new Group(jobs, { type: "training" }, trainingPanels, { link: steps, xLabel: "Step" });
    const system = new Group(jobs, { type: "system", node: 0 }, systemPanels, { link: times, xKind: "time" });
    this.#groups = jobs.length === 1 ? [training, system] : [training];
    this.#empty = empty;

    const nodes = element("select", { "aria-label": "Node" });
    nodes.addEventListener("change", () => {
      system.query = { type: "system", node: nodes.value };
      this.#hurry();
    });
    const hint = element("span", { class: "charts-hint" }, "Drag across a chart to zoom.");
    const tools = element("div", { class: "charts-bar", hidden: "" }, steps.smoothingControl(), hint);
    const heading = element("div", { class: "charts-bar", hidden: "" }, element("h2", {}, "System"), nodes);
    const status = element("p", { class: "charts-status", role: "status" }, "Loading the curves…");
    container.replaceChildren(status, tools, training.grid, heading, system.grid);
    this.#parts = { training, system, nodes, tools, heading, status };

    document.addEventListener("visibilitychange", () => this.#isWanted && this.#hurry());
    this.refresh();
  }

  /** Cheap to call often: one update runs at a time, a second apart, and none while the tab is hidden. */
  refresh() {
    this.#isWanted = true;
    if (!this.#isRunning) this.#run();
  }

  #hurry() {
    this.refresh();
    this.#wake?.();
  }

  async #run() {
    this.#isRunning = true;
    for (let pause = PAUSE_MS; this.#isWanted && !document.hidden; ) {
      this.#isWanted = false;
      const woken = new Promise((resolve) => (this.#wake = resolve));
      const errors = (await Promise.all(this.#groups.map((group) => group.update()))).flat();
      const refusal = errors.find((error) => !error.isTransient);
      const mayPass = errors.some((error) => error.isTransient);
      this.#describe(refusal?.message ?? (mayPass ? "The curves could not be updated. Trying again…" : null));
      this.#isWanted ||= mayPass;
      pause = mayPass ? Math.min(pause * 2, LONGEST_PAUSE_MS) : PAUSE_MS;
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
    }
    this.#isRunning = false;
  }

  #describe(trouble) {
    const { training, system, nodes, tools, heading, status } = this.#parts;
    const count = system.feeds[0]?.whole?.nodes ?? 0;
    while (nodes.length < count) nodes.add(new Option(`Node ${nodes.length}`, nodes.length));
    nodes.hidden = nodes.length < 2;
    heading.hidden = system.isEmpty && nodes.hidden;
    tools.hidden = training.isEmpty;
    const isTruncated = training.feeds.some((feed) => feed.whole?.isTruncated);
    const text = trouble ?? (training.isEmpty ? this.#empty : isTruncated ? "Only the first metrics by name are drawn." : "");
    if (status.textContent !== text) status.textContent = text;
    status.classList.toggle("charts-remark", !training.isEmpty);
  }
}
