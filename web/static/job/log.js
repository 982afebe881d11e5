// The log tab: its filters, and following the end.

import { on, sleep } from "../dom.js";
import { LogWindow } from "./log-window.js";

const POLL_MS = 1000;
const TYPING_MS = 300;
const BATCH_SCRIPT = "-1";

const part = (name) => document.getElementById(name ? `log-${name}` : "log");
const [scroller, form, follow, state, sources] = ["", "filter", "follow", "state", "sources"].map(part);
const attempts = () => JSON.parse(sources.dataset.attempts);
const isGrowing = () => "growing" in sources.dataset;

function nameOf({ attempt, node }) {
  const nodes = attempts().find(({ number }) => number === attempt)?.nodes;
  return `Attempt ${attempt} · ${node === null ? "batch script" : (nodes?.[node] ?? `node ${node}`)}`;
}

const log = new LogWindow(document.getElementById("job").dataset.id, scroller, part("lines"), nameOf);
const chosen = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
let filter, running, failed;

/** Options are changed in place, so that an open list stays open. */
function offer(select, options, wanted = select.value) {
  select.length = options.length;
  options.forEach(([value, text], index) => {
    if (select[index].text !== text || select[index].value !== `${value}`) Object.assign(select[index], { value, text });
  });
  select.value = options.some(([value]) => `${value}` === wanted) ? wanted : "";
}

function offerSources({ attempt, node } = {}) {
  const all = attempts();
  offer(form.attempt, [["", "All attempts"], ...all.map(({ number }) => [number, `Attempt ${number}`])], attempt);
  const names = all.find(({ number }) => `${number}` === form.attempt.value)?.nodes;
  const count = names?.length ?? Math.max(0, ...all.map(({ nodes }) => nodes.length));
  const nodes = Array.from({ length: count }, (_, index) => [index, names?.[index] ?? `Node ${index}`]);
  offer(form.node, [["", "All nodes"], ...nodes, [BATCH_SCRIPT, "Batch script"]], node);
}

function say(text, kind = "") {
  if (state.textContent !== text) state.textContent = text;
  state.className = kind;
}

function describe() {
  for (const [button, isWanted] of [[part("earlier"), log.hasEarlier], [part("later"), log.hasLater]]) {
    if (!isWanted && button === document.activeElement) scroller.focus({ preventScroll: true });
    button.hidden = !isWanted;
  }
  const nothing = filter.search ? "No line holds that text." : isGrowing() ? "Nothing is logged yet." : "Nothing was logged.";
  say(log.isEmpty ? nothing : "");
}

/** Does one thing to the window at a time: a new one takes over. What fails for a passing reason is done again. */
async function change(action) {
  log.abandon();
  const own = (running = Symbol());
  failed = undefined;
  try {
    await action();
    describe();
  } catch (error) {
    if (running !== own) return;
    failed = error.isTransient ? action : null;
    say(failed ? "The log could not be loaded. Trying again…" : error.message, "notice warn");
  }
  if (running === own) running = undefined;
}

function toEnd() {
  describe();
  scroller.scrollTop = scroller.scrollHeight;
}

function adopt() {
  filter = chosen();
  history.replaceState(null, "", `?${new URLSearchParams({ tab: "logs", ...filter })}`);
  // Following would search the rest of the log again each second.
  follow.disabled = Boolean(filter.search);
  follow.checked = !follow.disabled;
}

function open() {
  adopt();
  say(filter.search ? "Searching…" : "Loading the log…", "loading");
  change(() => log.open(filter).then(toEnd));
}

async function catchUp() {
  if (!log.isEmpty && !log.hasLater) await log.later();
  // Of a flood, only the end is wanted. The rest is a click away.
  if (log.isEmpty || log.hasLater) await log.open(filter);
  if (follow.checked) toEnd();
}

async function poll() {
  // It looks once more after the job has stopped, for its last lines.
  for (let isBehind = isGrowing(); ; await sleep(POLL_MS)) {
    isBehind ||= isGrowing();
    if (running || document.hidden || failed === null) continue;
    if (failed) await change(failed);
    else if (isBehind && follow.checked) {
      isBehind = isGrowing();
      await change(catchUp);
    }
  }
}

let typing;
form.addEventListener("input", ({ target }) => {
  if (target === follow) return follow.checked && change(catchUp);
  clearTimeout(typing);
  offerSources();
  typing = setTimeout(open, target === form.search ? TYPING_MS : 0);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  clearTimeout(typing);
  open();
});

let scrolledTo = 0;
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
  if (isAtEnd) follow.checked = !follow.disabled && !log.hasLater;
  else if (scroller.scrollTop < scrolledTo) follow.checked = false;
  scrolledTo = scroller.scrollTop;
});

on("click", "#log-earlier", () => {
  follow.checked = false;
  change(() => log.earlier());
});
on("click", "#log-later", () => change(() => log.later()));
on("click", "#log .context", (button) => {
  const [id, marked] = [button.closest(".stretch").dataset.id, filter.search];
  form.search.value = "";
  adopt();
  follow.checked = false;
  scroller.focus({ preventScroll: true });
  change(async () => {
    await log.openAt(id, filter, marked);
    describe();
    scroller.scrollTop = (scroller.querySelector("mark")?.offsetTop ?? 0) - scroller.clientHeight / 3;
  });
});

document.addEventListener("refreshed", () => offerSources());
const asked = Object.fromEntries(new URLSearchParams(location.search));
offerSources(asked);
form.search.value = asked.search ?? "";
open();
poll();
