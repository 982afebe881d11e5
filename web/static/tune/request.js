// From the form to the API's request, and from a refusal back to the field.

import { readForm, showRefusal } from "../forms.js";

const UNLESS_GIVEN = { hold_out: true, merge_weights: false, skip_invalid_records: false };

const problem = (param, message) => Object.assign(new Error(message), { param });

/** With LoRA's switch and its settings as the one value that the API takes. */
function readHyperparameters({ lora, hyperparameters = {} }) {
  return { ...hyperparameters, lora: hyperparameters.lora ?? lora };
}

/** Throws where a field is missing or cannot be read. */
export function readRequest(form, method) {
  const wrong = [...form.elements].find((field) => field.willValidate && !field.validity.valid);
  if (!method && form.elements.training_file.value) {
    throw problem("training_file", "This dataset is not ready to be trained on.");
  }
  if (wrong) throw problem(wrong.name, wrong.dataset.problem);
  const values = readForm(form);
  const { model, training_file, lora, hyperparameters, ...rest } = values;
  const isNeeded = ([name, value]) => value !== UNLESS_GIVEN[name] && value?.length !== 0;
  return {
    model: model.trim(),
    training_file,
    method: { type: method, [method]: { hyperparameters: readHyperparameters(values) } },
    ...Object.fromEntries(Object.entries(rest).filter(isNeeded)),
  };
}

/** The service names a setting by its whole path, or by its last part. */
export function refuse(form, error) {
  const { code, param } = error;
  const message = error instanceof SyntaxError ? `This is not valid JSON. ${error.message}` : error.message;
  const path = param === "method.type" ? "training_file" : param?.replace(/^method\.\w+\./, "");
  const name = [path, `hyperparameters.${path}`, `compute.${path}`].find((name) => form.elements[name]);
  const isBeside = name && !form.elements[name].matches?.(":disabled");
  const brief = message.replace(/^Invalid `[^`]+`: (.)/, (_, first) => first.toUpperCase());
  showRefusal(form, { code, param: name ?? path, message: isBeside ? brief : message });
}
