// What was typed is kept in this entry of the tab's history, so it outlasts a reload or a look at another page.

import { choose } from "./compute.js";
import { setPrompts } from "./prompts.js";

const PROMPTS = "sample_prompts[]";
const isTicked = (field) => ["checkbox", "radio"].includes(field.type);

export const recall = (name) => history.state?.[name];
export const remember = (values) => history.replaceState({ ...history.state, ...values }, "");

export function rememberForm(form) {
  const fields = [...form.elements].filter((field) => field.name);
  const single = fields.filter((field) => field.name !== PROMPTS);
  remember({
    fields: single.map((field) => [field.id, isTicked(field) ? field.checked : field.value]),
    prompts: fields.filter((field) => field.name === PROMPTS).map((field) => field.value),
  });
}

export function restoreForm() {
  for (const [id, value] of recall("fields") ?? []) {
    const field = document.getElementById(id);
    if (field?.matches("select")) choose(field, value);
    else if (field) field[isTicked(field) ? "checked" : "value"] = value;
    if (value && field?.closest("details")) field.closest("details").open = true;
  }
  if (recall("prompts")) setPrompts(recall("prompts"));
}
