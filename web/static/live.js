// Keeps each element with an id and `data-live` as a fresh render of the page has it. `data-live="5"` also asks for
// that every five seconds. Rows need ids, so that they stay themselves as others come and go.
// The document then gets the event `refreshed`.

import { projectHeader } from "./api.js";
import { morph } from "./morph.js";
import { signInLink, toast } from "./notices.js";

const RETRY_SECONDS = 2;
const regions = () => [...document.querySelectorAll("[data-live]")];
let timer, notice, running, next;

function say(content) {
  if (notice?.content === content) return;
  notice?.element.remove();
  notice = content && { content, element: toast(content, "warn", Infinity) };
}

/** Gives the seconds until it is wanted again. */
async function update() {
  try {
    const response = await fetch(location.href, { headers: projectHeader, signal: AbortSignal.timeout(20_000) });
    if (new URL(response.url).pathname === "/sign-in") {
      say(["Your session has ended. ", signInLink()]);
      return Infinity;
    }
    if (response.status >= 500 || response.status === 429) throw new Error(response.statusText);
    if (!response.ok) {
      say("What this page shows is gone, or you no longer have access to it.");
      return Infinity;
    }
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const region of regions()) {
      const fresh = page.getElementById(region.id);
      if (fresh) morph(region, fresh);
    }
    document.title = page.title;
  } catch {
    say("Reconnecting… What you see may be out of date.");
    return RETRY_SECONDS;
  }
  say(undefined);
  document.dispatchEvent(new Event("refreshed"));
  return interval();
}

const interval = () => Math.min(...regions().map((region) => Number(region.dataset.live) || Infinity));

function plan(seconds) {
  clearTimeout(timer);
  if (seconds < Infinity) timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
}

/** Settles once the page has tried to show what was true at the call. Calls in quick succession share a request. */
export function refresh() {
  if (!running) return (running = update().then(plan).finally(() => (running = undefined)));
  return (next ??= running.then(() => {
    next = undefined;
    return refresh();
  }));
}

const catchUp = () => !document.hidden && regions().length && refresh();
document.addEventListener("visibilitychange", catchUp);
addEventListener("online", catchUp);
plan(interval());
