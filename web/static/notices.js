// What a script has to say: in passing, or in a dialog.

import { element, prose } from "./dom.js";

/** `tone` is good, warn or bad. Gives the element, so that one without an end can be removed. */
export function toast(content, tone = "good", seconds = 6) {
  const notice = element("p", { class: `notice ${tone}` }, ...(Array.isArray(content) ? content : prose(content)));
  document.getElementById("toasts").append(notice);
  if (seconds < Infinity) setTimeout(() => notice.remove(), seconds * 1000);
  return notice;
}

export function signInLink(attributes = {}) {
  const here = encodeURIComponent(location.pathname + location.search);
  return element("a", { href: `/sign-in?again=1&return_to=${here}`, ...attributes }, "Sign in again");
}

function ask(heading, content, ...buttons) {
  const form = element("form", { method: "dialog", class: "stack" }, ...content, element("div", { class: "row end" }, ...buttons));
  const dialog = element("dialog", { "aria-label": heading }, element("h2", {}, heading), form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}

/** The first sentence of `question` is the heading. */
export async function confirm(question, verb) {
  const [, heading, rest] = question.match(/^(.*?\?(?=\s|$)|.*)\s*(.*)$/s);
  const buttons = [element("button", { autofocus: true }, "Go back"), element("button", { class: "primary", value: "yes" }, verb)];
  return (await ask(heading, [rest && element("p", {}, rest)], ...buttons)) === "yes";
}

export function copyable(text) {
  const button = element("button", { type: "button", class: "small", "data-copy": true }, "Copy");
  return element("div", { class: "copyable" }, element("pre", { tabindex: 0, class: "text" }, text), button);
}

export function reveal(heading, secret) {
  const warning = element("p", {}, "Copy it now. It is not shown again.");
  return ask(heading, [warning, copyable(secret)], element("button", { class: "primary" }, "Done"));
}
