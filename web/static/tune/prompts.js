// The list of sample prompts.

import { on } from "../dom.js";

const MOST = 16;
const [list, adder] = ["prompts", "add-prompt"].map((id) => document.getElementById(id));

function add(text) {
  list.append(document.getElementById("blank-prompt").content.cloneNode(true));
  adder.hidden = list.children.length >= MOST;
  return Object.assign(list.lastElementChild.querySelector("textarea"), { value: text });
}

export function setPrompts(texts) {
  list.replaceChildren();
  texts.forEach(add);
}

on("click", "#add-prompt", () => add("").focus());

on("click", "[data-remove-prompt]", (button) => {
  button.parentElement.remove();
  adder.hidden = false;
  adder.focus();
  list.dispatchEvent(new Event("input", { bubbles: true }));
});
