// Sends `<form data-api="POST /v1/…" method="dialog">` to the API as JSON. `{name}` in the path takes that field.
//
// A field named `a.b` nests, and those named `a[]` make a list. An empty field is left out, unless `data-empty`
// gives the JSON for it. Numbers, and checkboxes without a value, have their types; `data-type` names one of READERS.
//
// On the form: `data-confirm` asks first. After a success it gets the event `sent`, with the answer as `detail`;
// `data-reveal` shows that field of the answer once, under `data-reveal-heading`; and `data-then` goes to an address,
// in which `{id}` takes a field of the answer. Without that, the page is refreshed and says `data-done`.

import { call } from "./api.js";
import { element, on, prose } from "./dom.js";
import { refresh } from "./live.js";
import { confirm, reveal, signInLink, toast } from "./notices.js";

const READERS = {
  number: Number,
  gigabytes: (text) => Math.round(text * 1e9),
  json: JSON.parse,
  lines: (text) => text.split("\n").map((line) => line.trim()).filter(Boolean),
};

function valueOf(field) {
  if (field.type === "checkbox" && !field.hasAttribute("value")) return field.checked;
  if (["checkbox", "radio"].includes(field.type) && !field.checked) return undefined;
  if (field.value === "") return field.dataset.empty && JSON.parse(field.dataset.empty);
  try {
    return (READERS[field.dataset.type ?? field.type] ?? String)(field.value);
  } catch (error) {
    throw Object.assign(error, { param: field.name });
  }
}

export function readForm(form, submitter) {
  const body = {};
  for (const field of form.elements) {
    if (!field.name || field.matches(":disabled") || (field.matches("button") && field !== submitter)) continue;
    const [value, path] = [valueOf(field), field.name.replace(/\[\]$/, "").split(".")];
    const isList = field.name.endsWith("[]");
    if (value === undefined && !isList) continue;
    const last = path.pop();
    const parent = path.reduce((outer, name) => (outer[name] ??= {}), body);
    parent[last] = isList ? [...(parent[last] ?? []), ...(value === undefined ? [] : [value])] : value;
  }
  return body;
}

export function clearRefusal(form) {
  for (const message of form.querySelectorAll("[data-refusal]")) message.remove();
  for (const field of form.querySelectorAll("[aria-invalid]")) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-errormessage");
  }
}

const isShown = (field) => field.name && field.type !== "hidden" && !field.matches("button, :disabled, [hidden] *");

/** The field that `param` names, or that holds it, or the first within it. */
function fieldFor(form, param) {
  const fields = [...form.elements].filter(isShown);
  const [wanted, name] = [`${param?.replace(/\[\d+\]/g, "")}.`, (field) => `${field.name.replace("[]", "")}.`];
  return fields.find((field) => wanted.startsWith(name(field))) ?? fields.find((field) => name(field).startsWith(wanted));
}

let refusals = 0;

export function showRefusal(form, error) {
  clearRefusal(form);
  const content = prose(error.message.replace(/[.;]? GET \/v1.*/, "."));
  // In another tab, so that what was typed here stays.
  if (["sign_in_again", "session_ended", "missing_api_key"].includes(error.code)) content.push(" ", signInLink({ target: "_blank" }));
  const [field, id] = [fieldFor(form, error.param), `refusal-${++refusals}`];
  const message = element("p", { id, role: "alert", class: field ? "field-error" : "notice bad", "data-refusal": true }, ...content);
  if (field) {
    const [label, group] = [field.closest("label"), field.matches("[type=checkbox], [type=radio]") && field.closest("fieldset")];
    const holder = group || field.closest(".field");
    if (holder) holder.append(message);
    else (label ?? field).after(message);
    field.setAttribute("aria-invalid", "true");
    field.setAttribute("aria-errormessage", id);
    for (let fold = field.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
    field.focus();
  } else if (form.closest("dialog") || [...form.elements].some(isShown) && !form.closest("td")) {
    form.prepend(message);
    message.scrollIntoView({ block: "nearest" });
  } else {
    toast(content, "bad", 12);
  }
}

const fill = (template, take) => template.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(take(name)));

async function submit(form, submitter) {
  const settings = { ...form.dataset };
  const [method, template] = settings.api.split(" ");
  const body = readForm(form, submitter);
  const path = fill(template, (name) => {
    const value = body[name];
    delete body[name];
    return value;
  });
  if (settings.confirm && !(await confirm(settings.confirm, submitter?.textContent.trim() ?? "Go on"))) return;
  clearRefusal(form);
  form.ariaBusy = "true";
  const answer = await call(method, path, method === "DELETE" ? undefined : body);
  form.closest("dialog")?.close();
  form.dispatchEvent(new CustomEvent("sent", { detail: answer, bubbles: true }));
  if (settings.reveal) await reveal(settings.revealHeading, answer[settings.reveal]);
  if (settings.then) return location.assign(fill(settings.then, (name) => answer[name]));
  form.ariaBusy = null;
  await refresh();
  // What is not live would go back to its old values.
  if (form.closest("[data-live], dialog")) form.reset();
  if (settings.done) toast(settings.done);
}

on("submit", "form[data-api]", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  try {
    await submit(form, event.submitter);
  } catch (error) {
    showRefusal(form, error);
  } finally {
    form.ariaBusy = null;
  }
});
