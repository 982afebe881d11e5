// The list of jobs: filters apply at once, and ticks last through paging and filtering.

import { inProject } from "./api.js";
import { on } from "./dom.js";
import { refresh } from "./live.js";

const [filters, compare, count] = ["filters", "compare", "ticked"].map((id) => document.getElementById(id));
const most = Number(compare.dataset.most);
const key = `ticked jobs of ${document.body.dataset.project}`;
const ticked = new Set(JSON.parse(sessionStorage.getItem(key)));

function filter(event) {
  event.preventDefault();
  const query = new URLSearchParams([...new FormData(filters)].filter(([, value]) => value)).toString();
  history.replaceState(null, "", query ? `/jobs?${query}` : "/jobs");
  refresh();
}

function showTicks() {
  sessionStorage.setItem(key, JSON.stringify([...ticked]));
  for (const box of document.querySelectorAll("[form=compare]")) box.checked = ticked.has(box.value);
  compare.querySelector("[type=reset]").hidden = ticked.size === 0;
  compare.querySelector("[type=submit]").disabled = ticked.size < 2 || ticked.size > most;
  const advice = ticked.size > most ? `, and ${most} can be compared` : "";
  const text = ticked.size ? `${ticked.size} ticked${advice}` : "Tick jobs to compare them";
  if (count.textContent !== text) count.textContent = text;
}

filters.addEventListener("change", filter);
filters.addEventListener("submit", filter);
on("change", "[form=compare]", (box) => {
  if (!ticked.delete(box.value)) ticked.add(box.value);
  showTicks();
});
compare.addEventListener("reset", () => {
  ticked.clear();
  showTicks();
});
compare.addEventListener("submit", (event) => {
  event.preventDefault();
  location.assign(inProject(`/jobs/compare?${new URLSearchParams([...ticked].map((id) => ["id", id]))}`));
});
document.addEventListener("refreshed", showTicks);
addEventListener("pageshow", showTicks);
showTicks();
