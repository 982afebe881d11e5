// What the settings' forms do beyond sending themselves.

import { on } from "../dom.js";
import { signInLink, toast } from "../notices.js";

/** `data-when="ID VALUE"` puts a fieldset in play only while that control has that value. */
function followChoices() {
  for (const fieldset of document.querySelectorAll("[data-when]")) {
    const [id, wanted] = fieldset.dataset.when.split(" ");
    const control = document.getElementById(id);
    fieldset.hidden = fieldset.disabled = String(control.type === "checkbox" ? control.checked : control.value) !== wanted;
  }
}
for (const type of ["change", "refreshed"]) document.addEventListener(type, followChoices);
// These come before the fields have their values.
for (const type of ["reset", "pageshow"]) addEventListener(type, () => setTimeout(followChoices));

/** `data-must-be` holds its form back until the field has that value. */
function holdBack() {
  for (const field of document.querySelectorAll("[data-must-be]")) {
    field.form.querySelector("button:not([type])").disabled = field.value !== field.dataset.mustBe;
  }
}
for (const type of ["input", "refreshed"]) document.addEventListener(type, holdBack);

// A session can grow old while the page is open, and the service then gives the key that session's end.
on("sent", "#key-form", (form, { detail: key }) => {
  if (!key.expires_at || form.elements.expires_at.value) return;
  const end = new Date(key.expires_at * 1000).toLocaleString();
  toast([`The new key expires on ${end}, as your session does. `, signInLink(), " for one that lasts."], "warn", 60);
});

on("sent", "#webhook-test", (_, { detail: { status_code: status } }) => {
  toast(`The receiver answered ${status}.`, status >= 200 && status < 300 ? "good" : "bad");
});

// A log says last why its build ended.
function showEnds(within) {
  for (const log of within.querySelectorAll(".build-log pre")) log.scrollTop = log.scrollHeight;
}
document.addEventListener("toggle", ({ target }) => showEnds(target), true);
showEnds(document);
