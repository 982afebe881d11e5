// One model's column: what it was asked, and what it said.

import { element } from "../dom.js";

// So near the end, the reader is following, and has not scrolled back.
const FOLLOWING_PIXELS = 80;

export class Side {
  #log;
  #turns = [];

  constructor(root) {
    this.root = root;
    this.model = root.dataset.model;
    this.servedBy = root.dataset.servedBy;
    this.#log = root.querySelector(".turns");

    const log = this.#log;
    let height = 0;
    const follow = () => {
      if (height - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS) log.scrollTop = log.scrollHeight;
      height = log.scrollHeight;
    };
    new MutationObserver(follow).observe(log, { childList: true, subtree: true });
    log.addEventListener("load", follow, { capture: true });
  }

  /** The turns that were answered, if only in part. A failed one is left out, so that the roles alternate. */
  history() {
    return this.#turns
      .filter(({ answer }) => ["done", "stopped"].includes(answer.root.dataset.state) && answer.output.textContent)
      .map(({ question, answer }) => ({ asked: question.text, said: answer.output.textContent }));
  }

  add(question, answer) {
    // An earlier turn cannot be repeated once the conversation has gone on.
    this.#log.querySelector(".retry")?.remove();
    const shown = question.picture ? element("img", { src: question.picture, alt: question.text }) : question.text;
    const root = element("div", { class: "turn" }, element("div", { class: "question" }, shown), answer.root);
    this.#turns.push({ question, answer, root });
    this.#log.append(root);
    this.#log.scrollTop = this.#log.scrollHeight;
  }

  dropLast() {
    this.#turns.pop().root.remove();
  }

  clear() {
    while (this.#turns.length) this.dropLast();
  }
}
