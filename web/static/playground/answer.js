// One model's answer to one question, from the wait to its end.

import { element, prose } from "../dom.js";
import { signInLink } from "../notices.js";

const COLD = "Starting a replica, which can take a few minutes.";

function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

export class Answer {
  #began = performance.now();
  #note = element("p", { class: "note" });
  #elapsed = element("span", { class: "elapsed", "aria-hidden": "true" });
  #timer = setInterval(() => (this.#elapsed.textContent = clock(this.seconds)), 1000);

  /** Where the model's output goes. */
  output = element("div", { class: "text" });
  root = element("div", { class: "answer" }, this.output, element("div", { class: "foot" }, this.#note, this.#elapsed));

  constructor() {
    this.wait(null);
  }

  get seconds() {
    return (performance.now() - this.#began) / 1000;
  }

  #enter(state, note) {
    this.root.dataset.state = state;
    // Written only when it changes, or a screen reader would repeat it.
    if (this.#note.textContent !== note) this.#note.textContent = note;
    this.#note.classList.toggle("loading", state === "waiting");
    if (state === "waiting") return;
    clearInterval(this.#timer);
    this.#elapsed.remove();
    this.root.setAttribute("aria-busy", state === "streaming");
  }

  /** `reason` is what the replica waits for, or null if none is being started. */
  wait(reason) {
    this.#enter("waiting", reason === null ? "Waiting for the model…" : `${COLD} ${reason}`);
  }

  write(text) {
    if (!text) return;
    if (this.root.dataset.state === "waiting") this.#enter("streaming", "");
    this.output.append(text);
  }

  finish(...facts) {
    this.#enter("done", [...facts, `${this.seconds.toFixed(1)} s`].filter(Boolean).join(" · "));
  }

  stop() {
    this.#enter("stopped", "Stopped.");
  }

  fail({ message, status }, retry) {
    this.#enter("failed", "");
    this.#note.append(...prose(message.replace(/ GET \/v1.*/, "")));
    // In another tab, so that the conversation stays.
    if (status === 401) this.#note.append(" ", signInLink({ target: "_blank" }));
    const button = element("button", { type: "button", class: "small retry" }, "Try again");
    button.addEventListener("click", retry);
    this.#note.after(button);
  }
}
