// Uploads the sample dataset, and goes to its page.

import { call, request } from "../api.js";
import { on } from "../dom.js";
import { toast } from "../notices.js";

on("click", "[data-sample]", async (button) => {
  if (button.disabled) return;
  button.disabled = true;
  try {
    const form = new FormData();
    form.set("purpose", "fine-tune");
    form.set("file", await (await request("GET", "/samples/facts.jsonl")).blob(), "facts.jsonl");
    location.assign(`/datasets/${(await call("POST", "/v1/files", form)).id}`);
  } catch (error) {
    toast(error.message, "bad", 12);
  } finally {
    button.disabled = false;
  }
});
