// Follows the job's stream, and has the page drawn afresh when it says something.
// The document gets the event `measured` when there are new metrics.

import { events, request } from "../api.js";
import { sleep } from "../dom.js";
import { refresh } from "../live.js";

const PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 15_000;
const METRICS = new Set(["metrics", "system", "rewind", "done"]);

const job = document.getElementById("job");
let after = job.dataset.after;
let connection, isStale, isDrawing;

async function draw() {
  isStale = true;
  if (isDrawing) return;
  for (isDrawing = true; isStale; await sleep(PAUSE_MS)) {
    isStale = false;
    await refresh();
  }
  isDrawing = false;
}

/** Goes on after the last event that it saw, until the job ends or `signal` is aborted. */
async function follow(signal) {
  for (let pause = PAUSE_MS; !signal.aborted && !("ended" in job.dataset); pause = Math.min(pause * 2, LONGEST_PAUSE_MS)) {
    try {
      const path = `/v1/jobs/${job.dataset.id}/stream?logs=false&after=${after}`;
      for await (const { event, id } of events(await request("GET", path, undefined, { signal }))) {
        [after, pause] = [id ?? after, PAUSE_MS];
        if (METRICS.has(event)) document.dispatchEvent(new Event("measured"));
        if (event !== "system") draw();
        if (event === "done") return;
      }
    } catch (error) {
      if (signal.aborted) return;
      // That shows what is wrong, be it an outage or a session that has ended.
      draw();
      if (!error.isTransient) return;
    }
    await sleep(pause);
  }
}

/** A browser has only six connections to a site, so a tab that is out of sight holds none. */
function connect() {
  connection?.abort();
  connection = new AbortController();
  if (!document.hidden) follow(connection.signal);
}

document.addEventListener("visibilitychange", connect);
addEventListener("online", connect);
connect();
