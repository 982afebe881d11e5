// What every page does.

import { on } from "./dom.js";
import "./forms.js";
import { toast } from "./notices.js";

const { project, projectCookie } = document.body.dataset;

/** Links name no project, so the tab that is in use says which one it shows. */
function rememberProject() {
  const secure = projectCookie.startsWith("__Host-") ? "; Secure" : "";
  document.cookie = `${projectCookie}=${project}; Path=/; Max-Age=31536000; SameSite=Lax${secure}`;
}
if (project) {
  rememberProject();
  for (const type of ["focus", "pointerdown", "pageshow"]) addEventListener(type, rememberProject);
}

on("click", "[data-open]", (button) => document.getElementById(button.dataset.open).showModal());
on("click", "[data-close]", (button) => button.closest("dialog").close());

on("click", "[data-copy]", async (button) => {
  const source = button.closest(".copyable").firstElementChild;
  getSelection().selectAllChildren(source);
  // Over plain HTTP there is no clipboard API.
  const copied = await (navigator.clipboard?.writeText(source.textContent).then(() => true, () => false) ?? document.execCommand("copy"));
  toast(copied ? "Copied." : "It is selected. Copy it with your keyboard.", copied ? "good" : "warn", 3);
});

on("click", "[data-switch-theme]", () => {
  const root = document.documentElement.dataset;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.theme = (root.theme || system) === "dark" ? "light" : "dark";
  localStorage.theme = root.theme === system ? "" : root.theme;
});

on("click", "[popovertarget]", (button) => {
  const { left, right, bottom } = button.getBoundingClientRect();
  const side = left < innerWidth / 2 ? `auto auto ${left}px` : `${document.documentElement.clientWidth - right}px auto auto`;
  button.popoverTargetElement.style.inset = `${bottom + 4}px ${side}`;
});

/** A table that is wider than the window must be scrollable by keyboard. */
function markScrollers() {
  for (const box of document.querySelectorAll(".scroll")) {
    if (box.scrollWidth > box.clientWidth) box.tabIndex = 0;
    else box.removeAttribute("tabindex");
  }
}
new ResizeObserver(markScrollers).observe(document.body);
document.addEventListener("refreshed", markScrollers);
