import { Curves } from "../charts/curves.js";

const [job, container] = ["job", "curves"].map((id) => document.getElementById(id));

const name = job.querySelector("h1").textContent;
const curves = new Curves(container, [{ id: job.dataset.id, name }], { empty: container.dataset.empty });
document.addEventListener("measured", () => curves.refresh());

// A job that ended while its stream was away sends nothing more.
let drawnTo = job.dataset.after;
document.addEventListener("refreshed", () => {
  if (drawnTo !== job.dataset.after) curves.refresh();
  drawnTo = job.dataset.after;
});
