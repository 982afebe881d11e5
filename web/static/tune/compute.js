// Offers what the chosen cluster has. Whether a request fits is for the service to say.

import { element } from "../dom.js";

export function applyCluster(form) {
  const field = (name) => form.elements[`compute.${name}`];
  const { capabilities, partitions = [], gpuTypes = [], obstacle } = JSON.parse(field("cluster").selectedOptions[0].dataset.hardware ?? "{}");
  const all = capabilities?.shapes ?? [];
  const open = all.filter(({ priorities }) => !priorities.length || priorities.includes(field("priority").value));
  list(field("partition"), all.length ? open.map((shape) => shape.partition) : partitions);
  const within = open.filter((shape) => ["", shape.partition].includes(field("partition").value));
  list(field("gpu_type"), all.length ? within.map((shape) => shape.gpu_type) : gpuTypes);
  const shapes = within.filter((shape) => ["", shape.gpu_type].includes(field("gpu_type").value));

  const most = (name, overall) => Math.min(overall ?? Infinity, shapes.length ? Math.max(...shapes.map((shape) => shape[name] ?? Infinity)) : Infinity);
  const gpus = most("gpus_per_node", capabilities?.max_gpus_per_node);
  const usualGpus = Math.min(capabilities?.default_gpus_per_node, field("partition").value ? gpus : Infinity);
  field("gpus_per_node").placeholder = capabilities ? usualGpus : "Automatic";
  const limits = [
    [most("max_nodes", capabilities?.max_nodes), "node", ""],
    [gpus, "GPU", " a node"],
    [capabilities?.capacity.gpus ?? Infinity, "GPU", " in all"],
    [most("cpus_per_node"), "CPU", " a node"],
    [most("memory_gb"), "gigabyte", " a node"],
    [most("max_time_minutes"), "minute", " an attempt"],
  ].flatMap(([count, unit, each]) => (count < Infinity ? [`${count} ${unit}${count === 1 ? "" : "s"}${each}`] : []));
  say("limits", limits.length && `A job here may have at most ${new Intl.ListFormat("en-GB").format(limits)}.`);
  say("obstacle", obstacle && `The job would not start yet. ${obstacle}`);
}

/** Chooses it even if it is not listed. */
export function choose(select, value) {
  if (![...select.options].some((option) => option.value === value)) select.append(element("option", { value }, value));
  select.value = value;
}

function list(select, offered) {
  const chosen = select.value;
  const names = [...new Set(["", ...offered, chosen])].filter((name) => name !== null);
  const label = (name) => (!name ? "Any" : offered.includes(name) ? name : `${name} (not offered)`);
  const options = names.map((name) => element("option", { value: name }, label(name)));
  if (options.map((option) => option.text).join() !== [...select.options].map((option) => option.text).join()) {
    select.replaceChildren(...options);
    select.value = chosen;
  }
  select.closest(".field").hidden = names.length === 1;
}

function say(id, text) {
  Object.assign(document.getElementById(id), { hidden: !text, textContent: text || "" });
}
