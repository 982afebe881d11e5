// Which curves share a chart, what the chart is called, and in which order charts come.

import { look } from "./chart.js";
import { bytes, percent, withUnit } from "./format.js";

// In the order shown. A schedule is exact, so smoothing would only misplace it.
const TRAINING = new Map([
  ["loss", { title: "Loss" }],
  ["accuracy", { title: "Accuracy" }],
  ["mean_token_accuracy", { title: "Token accuracy" }],
  ["learning_rate", { title: "Learning rate", isExact: true }],
  ["lr", { title: "Learning rate", isExact: true }],
  ["grad_norm", { title: "Gradient norm" }],
  ["tokens_per_second", { title: "Tokens per second" }],
  ["examples_per_second", { title: "Examples per second" }],
  ["mfu", { title: "Model FLOPs utilization", yFormat: percent }],
  ["perplexity", { title: "Perplexity" }],
  ["epoch", { title: "Epoch", isExact: true }],
]);
const SYSTEM = new Map([
  ["gpu/utilization_percent", { title: "GPU utilization", yFormat: withUnit("%") }],
  ["gpu/memory_bytes", { title: "GPU memory", yFormat: bytes }],
  ["gpu/power_watts", { title: "GPU power", yFormat: withUnit(" W") }],
  ["gpu/temperature_celsius", { title: "GPU temperature", yFormat: withUnit(" °C") }],
  ["cpu_percent", { title: "CPU (100% is one core)", yFormat: withUnit("%") }],
  ["memory_bytes", { title: "Memory", yFormat: bytes }],
]);
const COUNTERS = ["step", "total_steps", "trained_tokens", "full_valid_examples"];
const SPLIT = /^(?:(train)|(full_valid|validation|valid|val|eval))[_/](.+)$/;

/** `members` have a `key`, and become the series of that key's panel. */
function grouped(members, known) {
  const order = [...known.keys()];
  const rank = (key) => (known.has(key) ? order.indexOf(key) : order.length);
  const keys = [...new Set(members.map(({ key }) => key))].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
  return keys.map((key) => ({ key, title: key, ...known.get(key), members: members.filter((one) => one.key === key) }));
}

/** A score's training and validation curves share a chart. Several jobs are told apart by colour. */
export function trainingPanels(feeds) {
  const members = feeds.flatMap((feed, place) =>
    feed
      .curves()
      .filter(({ name }) => !COUNTERS.includes(name))
      .map((curve) => {
        const [, , validation, score] = SPLIT.exec(curve.name) ?? [];
        return { key: score ?? curve.name, isValidation: Boolean(validation), job: feed.job, place, curve };
      }),
  );
  return grouped(members, TRAINING).map(({ members, isExact, ...panel }) => {
    members.sort((a, b) => a.place - b.place || a.isValidation - b.isValidation);
    const series = members.map(({ isValidation, job, place, curve }, index) => ({
      ...curve.points,
      means: curve.means,
      smooth: !isExact && !isValidation,
      ...(feeds.length > 1
        ? { name: isValidation ? `${job.name}, validation` : job.name, look: look(place, isValidation) }
        : { name: curve.name, look: look(index) }),
    }));
    const [{ curve, isValidation }] = members;
    const isLone = feeds.length === 1 && members.length === 1;
    const knownTitle = isLone && isValidation ? `${panel.title}, validation` : panel.title;
    return { ...panel, title: isLone && !TRAINING.has(panel.key) ? curve.name : knownTitle, metric: curve.name, series };
  });
}

export function systemPanels([feed]) {
  const members = feed
    .curves()
    .filter(({ name }) => name !== "memory_total_bytes")
    .map((curve) => ({ key: curve.gpu === null ? curve.name : `gpu/${curve.name}`, curve }));
  return grouped(members, SYSTEM).map(({ members, ...panel }) => ({
    ...panel,
    metric: panel.key,
    series: members.map(({ curve }) => ({
      ...curve.points,
      name: curve.gpu === null ? `Node ${curve.node}` : `GPU ${curve.gpu}`,
    })),
  }));
}
