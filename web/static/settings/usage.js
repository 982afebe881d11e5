// Draws a chart for each figure that was used, day by day.

import { call } from "../api.js";
import { Chart, look } from "../charts/chart.js";
import * as format from "../charts/format.js";
import { element, prose } from "../dom.js";

const DAY = 86_400;
const MOST_SERIES = 8;
const FIGURES = [
  { title: "GPU-hours", of: (row) => row.gpu_hours },
  { title: "Trained tokens", of: (row) => row.trained_tokens },
  { title: "Calls to models", of: (row) => row.requests },
  { title: "Stored", of: (row) => row.stored_bytes, yFormat: format.bytes, isProjectWide: true },
];

const seconds = (day) => Date.parse(day) / 1000;

async function fetchRows(address) {
  const rows = [];
  for (let after = ""; ; ) {
    const page = await call("GET", `${address}limit=10000&after=${encodeURIComponent(after)}`);
    rows.push(...page.data);
    if (!page.has_more) return rows;
    after = page.last_id;
  }
}

/** Gives each name its place among the series: the same in every chart, and shared by the smallest. */
function rank(rows, nameOf) {
  const shares = new Map();
  for (const { of } of FIGURES.filter(({ isProjectWide }) => !isProjectWide)) {
    const total = rows.reduce((sum, row) => sum + of(row), 0) || 1;
    for (const row of rows) shares.set(nameOf(row), (shares.get(nameOf(row)) ?? 0) + of(row) / total);
  }
  const names = [...shares.keys()].sort((a, b) => shares.get(b) - shares.get(a));
  const shown = names.length > MOST_SERIES ? [...names.slice(0, MOST_SERIES - 1), "Others"] : names;
  return { names: shown, placeOf: (row) => (shown.includes(nameOf(row)) ? shown.indexOf(nameOf(row)) : MOST_SERIES - 1) };
}

function draw(container, rows) {
  const { by, start, end } = container.dataset;
  const x = Array.from({ length: (seconds(end) - seconds(start)) / DAY + 1 }, (_, index) => seconds(start) + index * DAY);
  const brokenDown = by !== "day" && rank(rows, (row) => row[by] ?? `No ${by}`);
  container.replaceChildren();
  for (const { title, of, yFormat = format.number, isProjectWide } of FIGURES) {
    const whole = { names: [title], placeOf: () => 0 };
    const { names, placeOf } = brokenDown && (by === "project" || !isProjectWide) ? brokenDown : whole;
    const series = names.map((name, place) => ({ name, x, y: x.map(() => 0), look: look(place) }));
    for (const row of rows) series[placeOf(row)].y[(seconds(row.day) - x[0]) / DAY] += of(row);
    const used = series.filter(({ y }) => y.some(Boolean));
    if (used.length) new Chart(container, { title, xKind: "day", kind: "bars", controls: false, yFormat }).set(used);
  }
}

async function load(container) {
  try {
    draw(container, await fetchRows(container.dataset.daily));
  } catch (error) {
    const again = element("button", { class: "small" }, "Try again");
    again.addEventListener("click", () => load(container));
    container.replaceChildren(element("p", { class: "notice bad", role: "alert" }, "The charts did not load. ", ...prose(error.message), " ", again));
  }
}

const container = document.getElementById("usage-charts");
if (container) load(container);
