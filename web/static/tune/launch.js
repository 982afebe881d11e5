// Runs the preflight, and starts the job.

import { call } from "../api.js";
import { refresh } from "../live.js";
import { recall, remember } from "./memory.js";
import { putInAddress } from "./offer.js";

const panel = () => document.getElementById("preflight").dataset;
const keys = new Map();

/** Until it has an answer, the same request has the same key: sending it again cannot make a second job. */
async function create(request) {
  const text = JSON.stringify(request);
  if (!keys.has(text)) keys.set(text, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const job = await call("POST", "/v1/fine_tuning/jobs", request, { headers: { "Idempotency-Key": keys.get(text) } });
  keys.delete(text);
  return job;
}

/** All of a request that a preflight depends on. */
function essence({ name, experiment, suffix, metadata, integrations, sample_prompts, ...rest }) {
  return JSON.stringify(rest);
}

export const isStale = (request) => Boolean(panel().job) && (!request || essence(request) !== recall("checked")?.essence);

/** The seed picks the records that are held out. With the preflight's, the job trains on just what that showed. */
export function withCheckedSeed(request) {
  return panel().job && !isStale(request) ? { ...request, seed: recall("checked").seed } : request;
}

async function dropUnfinished() {
  // It may have ended meanwhile, and if this fails it ends by itself.
  if (panel().state === "waiting") await call("POST", `/v1/jobs/${panel().job}/cancel`).catch(() => {});
}

export async function preflight(request) {
  const { integrations, ...local } = request;
  const job = await create({ ...local, dry_run: true, ephemeral: true });
  await dropUnfinished();
  remember({ checked: { essence: essence(request), seed: job.seed } });
  putInAddress({ preflight: job.id });
  await refresh();
}

export async function start(request) {
  const job = await create(withCheckedSeed(request));
  await dropUnfinished();
  location.assign(`/jobs/${job.id}`);
}

let reported;

/** The error of a preflight that has just failed. */
export function takeFailure() {
  if (!panel().error || reported === panel().job) return undefined;
  reported = panel().job;
  return JSON.parse(panel().error);
}
