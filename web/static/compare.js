import { Curves } from "./charts/curves.js";

const jobs = [...document.querySelectorAll("[data-job]")].map((head) => ({ id: head.dataset.job, name: head.textContent }));
const curves = new Curves(document.getElementById("curves"), jobs, { empty: "These jobs have reported no metrics." });
document.addEventListener("refreshed", () => curves.refresh());
