// Calls a model, and keeps asking while its replica starts, which can take many minutes.

import { call, request } from "../api.js";

// A warm model answers sooner than this, and so costs no look at the deployments.
const LOOK_EVERY_MS = 1500;
const ASK_AGAIN_MS = 2000;
const MOST_UNANSWERED = 3;

function pause(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const abort = () => reject(signal.reason);
    signal.addEventListener("abort", abort, { once: true });
    setTimeout(() => {
      signal.removeEventListener("abort", abort);
      resolve();
    }, milliseconds);
  });
}

/** What the replicas of a base model wait for. Null if one is ready, so that only the answer is awaited. */
async function obstacle(servedBy, signal) {
  const { data } = await call("GET", "/v1/deployments", undefined, { signal });
  const replicas = data.filter(({ model }) => model === servedBy).flatMap((found) => found.replicas);
  return replicas.some(({ ready }) => ready) ? null : (replicas.at(-1)?.detail ?? "");
}

async function watch(servedBy, signal, report) {
  while (!signal.aborted) {
    try {
      await pause(LOOK_EVERY_MS, signal);
      const reason = await obstacle(servedBy, signal);
      if (!signal.aborted) report(reason);
    } catch {
      // The call itself reports an outage.
    }
  }
}

/** The response to a call that streams, and otherwise its JSON. Until it begins, `answer` shows why not. */
export async function ask(side, path, body, answer, signal) {
  const watching = new AbortController();
  // A refusal knows more than the deployment does, such as that the cluster is under maintenance.
  let refusal = null;
  let unanswered = 0;
  watch(side.servedBy, watching.signal, (reason) => answer.wait(reason === null ? null : (refusal ?? reason)));
  try {
    for (;;) {
      try {
        return await (body.stream ? request : call)("POST", path, { model: side.model, ...body }, { signal });
      } catch (error) {
        // A replica that has died is replaced once its worker notices.
        if (error.code === "replica_unreachable" && ++unanswered < MOST_UNANSWERED) continue;
        if (error.code !== "model_starting") throw error;
        refusal = error.message.replace(/^.*?ask again\.\s*/, "") || null;
        answer.wait(refusal ?? "");
        await pause(ASK_AGAIN_MS, signal);
      }
    }
  } finally {
    watching.abort();
  }
}
