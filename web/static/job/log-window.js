// A bounded window onto a job's log. It grows at either end, and lets go of the other.

import { call } from "../api.js";
import { element } from "../dom.js";
import { draw } from "./terminal.js";

const PAGE = { limit: 200, page_bytes: 48 << 10 };
const MOST_CHARACTERS = 400_000;
const MOST_ELEMENTS = 6000;

export class LogWindow {
  hasEarlier = false;
  hasLater = false;
  #filter = {};
  #requests = new AbortController();

  /** `nameOf(stretch)` says whose lines they are. */
  constructor(jobId, scroller, list, nameOf) {
    Object.assign(this, { jobId, scroller, list, nameOf });
  }

  get isEmpty() {
    return !this.list.firstChild;
  }

  /** Shows the end of what `filter` selects. */
  async open(filter = this.#filter) {
    this.#reset(filter);
    const page = await this.#fetch("desc");
    this.list.replaceChildren(...this.#blocks(page).reverse());
    [this.hasEarlier, this.hasLater] = [page.has_more, false];
    this.#label();
  }

  /** Shows the stretch `id` and what follows it, with `marked` marked. */
  async openAt(id, filter, marked) {
    this.#reset(filter);
    const before = await this.#fetch("desc", id, { limit: 1 });
    const page = await this.#fetch("asc", before.first_id);
    this.list.replaceChildren(...this.#blocks(page, marked));
    [this.hasEarlier, this.hasLater] = [before.data.length > 0, page.has_more];
    this.#label();
  }

  async earlier() {
    const anchor = this.list.firstChild;
    const page = await this.#fetch("desc", anchor.dataset.id);
    this.#holding(anchor, () => {
      this.list.prepend(...this.#blocks(page).reverse());
      this.hasLater = this.#shed("lastChild", anchor) || this.hasLater;
    });
    this.hasEarlier = page.has_more;
  }

  async later() {
    const anchor = this.list.lastChild;
    const page = await this.#fetch("asc", anchor?.dataset.id);
    this.#holding(anchor, () => {
      this.list.append(...this.#blocks(page));
      this.hasEarlier = this.#shed("firstChild", anchor) || this.hasEarlier;
    });
    this.hasLater = page.has_more;
  }

  /** An answer to an earlier question must not land among the new lines. */
  abandon() {
    this.#requests.abort();
    this.#requests = new AbortController();
  }

  #reset(filter) {
    this.abandon();
    this.#filter = filter;
  }

  #fetch(order, after, limits = PAGE) {
    const query = new URLSearchParams({ ...this.#filter, ...limits, order, ...(after && { after }) });
    return call("GET", `/v1/jobs/${this.jobId}/logs?${query}`, undefined, { signal: this.#requests.signal });
  }

  #blocks(page, marked = this.#filter.search) {
    return page.data.map((stretch) => {
      const source = element("div", { class: "source" }, this.nameOf(stretch));
      const block = element("div", { class: "stretch", "data-id": stretch.id }, source);
      if (this.#filter.search) block.append(element("button", { type: "button", class: "context" }, "Show in context"));
      const lines = element("div", { class: "lines" });
      lines.append(draw(stretch.text, marked));
      block.append(lines);
      return block;
    });
  }

  /** Drops stretches from one end, but never the one that is being read. Says whether it did. */
  #shed(end, anchor) {
    let characters = this.list.textContent.length;
    let elements = this.list.querySelectorAll("*").length;
    const before = this.list.childElementCount;
    while ((characters > MOST_CHARACTERS || elements > MOST_ELEMENTS) && anchor && this.list[end] !== anchor) {
      characters -= this.list[end].textContent.length;
      elements -= this.list[end].querySelectorAll("*").length + 1;
      this.list[end].remove();
    }
    return this.list.childElementCount < before;
  }

  /** Keeps `anchor` where it is on the screen. */
  #holding(anchor, change) {
    const top = () => anchor?.lastChild.getBoundingClientRect().top ?? 0;
    const before = top();
    change();
    this.#label();
    this.scroller.scrollTop += top() - before;
  }

  #label() {
    let previous;
    for (const source of this.list.querySelectorAll(".source")) {
      source.hidden = source.textContent === previous;
      previous = source.textContent;
    }
  }
}
