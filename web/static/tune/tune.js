// The form for a new fine-tune.

import { on } from "../dom.js";
import { clearRefusal } from "../forms.js";
import { applyCluster } from "./compute.js";
import { isStale, preflight, start, takeFailure, withCheckedSeed } from "./launch.js";
import { recall, remember, rememberForm, restoreForm } from "./memory.js";
import { applyOffer, askForOffer, guessed, offer } from "./offer.js";
import { readRequest, refuse } from "./request.js";
import { SNIPPETS } from "./snippets.js";

const form = document.getElementById("tune");
const dialog = document.getElementById("code");

async function settledRequest() {
  await askForOffer(form);
  clearRefusal(form);
  return readRequest(form, offer().method);
}

function readableRequest() {
  try {
    return readRequest(form, offer().method);
  } catch {
    return undefined;
  }
}

function update() {
  applyOffer(form);
  applyCluster(form);
  const stale = isStale(readableRequest());
  document.getElementById("stale").hidden = !stale;
  const failure = takeFailure();
  if (failure?.param && !stale) refuse(form, failure);
}

function save() {
  rememberForm(form);
  remember({ guessed: [...guessed] });
}

function edited({ target }) {
  guessed.delete(target.name);
  if (target.ariaInvalid) clearRefusal(form);
  if (target.name === "compute.cluster") form.elements["compute.partition"].value = form.elements["compute.gpu_type"].value = "";
  update();
}

async function submit(event) {
  event.preventDefault();
  if (form.ariaBusy) return;
  const button = event.submitter;
  form.ariaBusy = "true";
  button.toggleAttribute("data-pressed", true);
  try {
    const request = await settledRequest();
    save();
    // It stays busy until the job's page has come.
    if (button.value === "start") return await start(request);
    await preflight(request);
  } catch (error) {
    refuse(form, error);
  }
  rest();
}

function rest() {
  form.ariaBusy = null;
  form.querySelector("[data-pressed]")?.removeAttribute("data-pressed");
}

async function showCode(language) {
  try {
    dialog.querySelector("pre").textContent = SNIPPETS[language](withCheckedSeed(await settledRequest()));
  } catch (error) {
    return refuse(form, error);
  }
  for (const button of dialog.querySelectorAll("[aria-pressed]")) button.ariaPressed = String(button.value === language);
  if (!dialog.open) dialog.showModal();
}

if (form) {
  const unset = ["lora", "model"].filter((name) => !form.elements[name].value);
  for (const name of recall("guessed") ?? unset) guessed.add(name);
  restoreForm();
  update();
  askForOffer(form);
  document.getElementById("origin").textContent = location.origin;

  form.addEventListener("input", edited);
  form.addEventListener("change", () => {
    save();
    askForOffer(form);
  });
  form.addEventListener("submit", submit);
  document.addEventListener("refreshed", () => {
    update();
    askForOffer(form);
  });
  addEventListener("beforeunload", save);
  addEventListener("pageshow", rest);
  on("click", "#suggestions button", (button) => {
    form.elements.model.value = button.value;
    edited({ target: form.elements.model });
    save();
  });
  on("click", "#show-code", () => showCode(dialog.querySelector("[aria-pressed=true]").value));
  on("click", "#code [aria-pressed]", (button) => showCode(button.value));
}
