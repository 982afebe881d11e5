// Uploads an adapter's files and makes a model of them.

import { call } from "./api.js";
import { on } from "./dom.js";
import { clearRefusal, readForm, showRefusal } from "./forms.js";

// If the tab is closed midway, what was uploaded goes by itself.
const KEPT_SECONDS = 86_400;

async function upload(file, signal) {
  const body = new FormData();
  body.set("purpose", "user_data");
  body.set("expires_after[anchor]", "created_at");
  body.set("expires_after[seconds]", KEPT_SECONDS);
  body.set("file", file);
  return (await call("POST", "/v1/files", body, { signal })).id;
}

on("submit", "#adapter", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  clearRefusal(form);
  form.ariaBusy = "true";
  const [files, cancel] = [[], new AbortController()];
  form.closest("dialog").onclose = () => cancel.abort();
  let model;
  try {
    for (const file of form.elements.files.files) files.push(await upload(file, cancel.signal));
    model = await call("POST", "/v1/models", { ...readForm(form), files });
  } catch (error) {
    if (!cancel.signal.aborted) showRefusal(form, error);
  }
  // The model has its own hold on the bytes.
  await Promise.allSettled(files.map((id) => call("DELETE", `/v1/files/${id}`)));
  form.ariaBusy = null;
  if (model) location.assign(`/models/${model.id.split("/").map(encodeURIComponent).join("/")}`);
});
