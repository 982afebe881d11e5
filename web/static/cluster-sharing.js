// A grant confirms the sharing of a cluster by naming all the projects that will have it.

import { on } from "./dom.js";

on("change", "form[data-granted]", (form) => {
  const { shared_by: confirmation, "grant[]": newcomer } = form.elements;
  confirmation.value = JSON.stringify([...JSON.parse(form.dataset.granted), newcomer.value]);
});
