// Fits the form to the chosen dataset: the method's fields, their defaults, and a first model.

import { refresh } from "../live.js";

/** The fields on which the defaults of others depend. */
const DECISIVE = ["n_epochs", "max_steps", "batch_size", "max_length", "learning_rate_multiplier", "lora.rank"];

/** What the script filled in, and so may change again. Anything that a person chose stays. */
export const guessed = new Set();

export const offer = () => JSON.parse(document.getElementById("offer").dataset.offer);

export function putInAddress(params) {
  const address = new URL(location);
  for (const [name, value] of Object.entries(params)) address.searchParams.set(name, value);
  const hasChanged = address.href !== location.href;
  if (hasChanged) history.replaceState(history.state, "", address);
  return hasChanged;
}

let asking;

/** Settles once the page shows the offer for what the form now holds. */
export function askForOffer(form) {
  const given = { lora: form.elements.lora.value === "true" };
  for (const name of DECISIVE) {
    const field = form.elements[`hyperparameters.${name}`];
    if (field.matches(":enabled:valid") && field.value) given[name] = Number(field.value);
  }
  const { "lora.rank": rank, ...rest } = given;
  const params = { file: form.elements.training_file.value, given: JSON.stringify(rank ? { ...rest, lora: { rank } } : rest) };
  if (params.file && putInAddress(params)) asking = refresh();
  return asking;
}

export function applyOffer(form) {
  const { method, lacks, usesLora = true, defaults, model } = offer();
  const fields = form.elements;
  for (const [name, value] of [["lora", String(usesLora)], ["model", model ?? ""]]) {
    if (guessed.has(name) && fields[name] !== document.activeElement) fields[name].value = value;
  }
  const adapter = document.getElementById("adapter-fields");
  adapter.hidden = adapter.disabled = fields.lora.value === "false";

  for (const holder of form.querySelectorAll("[data-field]")) {
    const name = holder.dataset.field;
    const field = fields[name] ?? holder;
    if (lacks) holder.hidden = lacks.includes(name);
    field.disabled = holder.hidden;
    if (!name.startsWith("hyperparameters.") || !field.matches("input")) continue;
    field.dataset.hint ??= field.placeholder;
    const value = name.split(".").slice(1).reduce((outer, key) => outer?.[key], defaults);
    field.placeholder = field.dataset.hint || (value == null ? "Automatic" : shortest(value));
  }
  for (const option of fields.validation_file.options) {
    const suits = !option.value || option.selected || (option.dataset.method === method && option.value !== fields.training_file.value);
    option.hidden = option.disabled = Boolean(method) && !suits;
  }
  for (const button of document.getElementById("suggestions").children) {
    button.ariaPressed = String(button.value === fields.model.value.trim());
  }
}

function shortest(number) {
  const rounded = Number(number.toPrecision(6));
  return rounded > 0 && rounded < 0.01 ? rounded.toExponential() : String(rounded);
}
