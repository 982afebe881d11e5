// Sends one file in parts, and outlasts dropped connections.

import { ApiError, call, inProject, renewSession, unreachable } from "../api.js";

const PART_BYTES = 8 << 20;
const PARALLEL_PARTS = 3;
const STALL_MS = 60_000;
const LONGEST_WAIT_MS = 5000;
// A service that cannot be reached is tried until the person gives up; one that answers with a fault is not.
const FAULTS_ALLOWED = 3;
const PROXY_LIMIT = "A proxy refused the upload. Ask the operator to let it pass requests of 10 MB.";

/** Resolves to the new file. `onProgress(bytes)` and `onOutage(isOut)` say how it goes. */
export async function send(file, { signal: cancelled, onProgress = () => {}, onOutage = () => {} }) {
  if (file.size === 0) throw new Error("The file is empty. Choose one that holds records.");
  const failed = new AbortController();
  const signal = AbortSignal.any([cancelled, failed.signal]);
  const persist = (step) => retrying(step, signal, onOutage);
  const post = (path, body) => persist(() => call("POST", path, body, { signal }));

  const upload = await post("/v1/uploads", { filename: file.name, bytes: file.size, purpose: "fine-tune" });
  const path = `/v1/uploads/${upload.id}`;
  // An upload that cannot be cancelled now expires by itself.
  const discard = () => fetch(inProject(`${path}/cancel`), { method: "POST", keepalive: true }).catch(() => {});
  addEventListener("pagehide", discard);

  const sent = new Array(Math.ceil(file.size / PART_BYTES)).fill(0);
  const partIds = [];
  const waiting = sent.keys();
  async function sendParts() {
    for (const index of waiting) {
      const bytes = await read(file, index * PART_BYTES);
      const advance = (share) => {
        sent[index] = share * bytes.size;
        onProgress(sent.reduce((sum, part) => sum + part));
      };
      partIds[index] = (await persist(() => sendPart(path, bytes, signal, advance))).id;
    }
  }
  try {
    await Promise.all(Array.from({ length: PARALLEL_PARTS }, sendParts));
    return (await post(`${path}/complete`, { part_ids: partIds })).file;
  } catch (error) {
    failed.abort();
    await discard();
    throw error;
  } finally {
    removeEventListener("pagehide", discard);
  }
}

// Read before sending, since a request cannot tell a file that has gone from a network that has.
async function read(file, start) {
  try {
    return new Blob([await file.slice(start, start + PART_BYTES).arrayBuffer()]);
  } catch {
    throw new Error("It could not be read. If it is a folder, zip it; if it has changed, choose it again.");
  }
}

async function sendPart(path, bytes, signal, advance) {
  try {
    return await postWithProgress(`${path}/parts`, bytes, signal, advance);
  } catch (error) {
    advance(0);
    if (error.code !== "token_expired") throw error;
    await renewSession();
    return postWithProgress(`${path}/parts`, bytes, signal, advance);
  }
}

// `fetch` does not say how much of a body has left.
function postWithProgress(path, bytes, signal, advance) {
  signal.throwIfAborted();
  const form = new FormData();
  form.set("data", bytes);
  const request = new XMLHttpRequest();
  const abort = () => request.abort();
  let stall = setTimeout(abort, STALL_MS);
  signal.addEventListener("abort", abort);
  request.upload.addEventListener("progress", ({ loaded, total }) => {
    clearTimeout(stall);
    stall = setTimeout(abort, STALL_MS);
    advance(loaded / total);
  });
  return new Promise((resolve, reject) => {
    request.addEventListener("loadend", () => {
      clearTimeout(stall);
      signal.removeEventListener("abort", abort);
      const { status, response } = request;
      if (status === 200 && response) resolve(response);
      else if (!response?.error) reject(status === 413 ? new ApiError(status, { message: PROXY_LIMIT }) : unreachable());
      else reject(new ApiError(status, response.error, Number(request.getResponseHeader("Retry-After"))));
    });
    request.open("POST", inProject(path));
    request.responseType = "json";
    request.send(form);
  });
}

async function retrying(step, signal, onOutage) {
  for (let tries = 0, faults = 0; ; tries += 1) {
    try {
      const result = await step();
      if (tries > 0) onOutage(false);
      return result;
    } catch (error) {
      signal.throwIfAborted();
      // An invalid body is one that broke off on its way.
      const isFault = error.status === 500 || error.code === "invalid_body";
      if (isFault ? ++faults > FAULTS_ALLOWED : !error.isTransient) throw error;
      onOutage(true);
      await pause(Math.min(250 * 2 ** tries, LONGEST_WAIT_MS), signal);
    }
  }
}

function pause(ms, signal) {
  const over = AbortSignal.any([signal, AbortSignal.timeout(ms)]);
  return new Promise((resolve) => over.addEventListener("abort", resolve));
}
