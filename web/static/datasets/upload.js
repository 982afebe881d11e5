// Takes files that are dropped or chosen, sends them in turn, and shows how each is doing.

import { element, prose } from "../dom.js";
import { refresh } from "../live.js";
import { send } from "./transfer.js";

const [input, list, zone] = ["#files", "#uploads", ".drop"].map((selector) => document.querySelector(selector));
const unfinished = new Set();
let queue = Promise.resolve();

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

class Upload {
  constructor(file) {
    this.file = file;
    this.name = element("strong", { class: "clip", dir: "auto" }, file.name);
    this.amount = element("span", { class: "muted number" });
    this.bar = element("progress", { max: file.size || 1, value: 0, "aria-label": file.name });
    this.status = element("p", { role: "status" });
    this.buttons = element("div", { class: "row" });
    list.append((this.row = element("li", {}, this.name, this.amount, this.buttons, this.bar, this.status)));
    list.hidden = false;
    this.enqueue();
  }

  enqueue() {
    const stop = new AbortController();
    unfinished.add(this);
    this.show("waiting", "Waiting…");
    this.advance(0);
    this.offer({ Cancel: () => (stop.abort(), this.remove()) });
    queue = queue.then(() => stop.signal.aborted || this.run(stop.signal));
  }

  async run(signal) {
    const report = (isOut) => {
      if (isOut) this.show("interrupted", "The connection dropped. Trying again…");
      else this.show("sending", this.bar.value < this.file.size ? "Uploading…" : "Reading…");
    };
    const onProgress = (bytes) => {
      const isFurther = bytes > this.bar.value;
      this.advance(bytes);
      if (isFurther) report(false);
    };
    try {
      report(false);
      this.finish(await send(this.file, { signal, onProgress, onOutage: report }));
    } catch (error) {
      // One that was cancelled at the last moment may have become a file.
      if (signal.aborted) return void refresh();
      unfinished.delete(this);
      this.show("failed", error.message);
      this.offer({ "Try again": () => this.enqueue(), Dismiss: () => this.remove() });
    }
  }

  finish({ id }) {
    unfinished.delete(this);
    // With several files, a failure to be seen or a dialog in use, no one page is the next.
    if (list.children.length === 1 && !document.querySelector("dialog[open]")) return location.assign(`/datasets/${id}`);
    this.show("done", "Uploaded.");
    this.name.replaceChildren(element("a", { class: "plain", href: `/datasets/${id}` }, this.file.name));
    this.offer({ Dismiss: () => this.remove() });
    refresh();
  }

  advance(bytes) {
    this.bar.value = bytes;
    this.amount.textContent = `${size(bytes)} of ${size(this.file.size)}`;
  }

  show(state, message) {
    this.row.dataset.state = state;
    if (this.status.textContent !== message) this.status.replaceChildren(...prose(message));
  }

  offer(actions) {
    const hadFocus = this.buttons.contains(document.activeElement);
    const buttons = Object.entries(actions).map(([verb, act]) => {
      const button = element("button", { type: "button", class: "small", "aria-label": `${verb}: ${this.file.name}` }, verb);
      button.addEventListener("click", act);
      return button;
    });
    this.buttons.replaceChildren(...buttons);
    if (hadFocus) buttons[0].focus();
  }

  remove() {
    unfinished.delete(this);
    this.row.remove();
    list.hidden = !list.children.length;
    input.focus();
  }
}

const add = (files) => [...files].forEach((file) => new Upload(file));

function takeChosen() {
  add(input.files);
  // So that choosing the same file again is a change.
  input.value = "";
}
input.addEventListener("change", takeChosen);
// Files may have been chosen before this script came.
takeChosen();

// The whole page takes a drop: one that missed would have the browser open the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    zone.classList.toggle("over", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}

addEventListener("beforeunload", (event) => unfinished.size && event.preventDefault());
// Going back to a page that the browser kept must not show an upload that has ended as still going.
addEventListener("pageshow", (event) => event.persisted && location.reload());
