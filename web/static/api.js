// The service's API, called with the session's cookie.

const project = document.body.dataset.project;
export const projectHeader = project ? { "OpenAI-Project": project } : {};

/** `status` is 0 if the service was not reached. */
export class ApiError extends Error {
  constructor(status, { message, code, param }, retryAfter) {
    super(message);
    Object.assign(this, { status, code, param, retryAfter });
  }

  get isTransient() {
    return this.status === 0 || this.status >= 500 || (this.status === 429 && this.retryAfter > 0);
  }
}

export const unreachable = () =>
  new ApiError(0, { code: "unreachable", message: "The service cannot be reached. Check your connection, and try again." });

/** For an `href` or a `src`, which can send no header. */
export const inProject = (path) => `${path}${path.includes("?") ? "&" : "?"}in_project=${project}`;

async function send(method, path, body, { signal, headers } = {}) {
  const isJson = body !== undefined && !(body instanceof FormData || body instanceof Blob);
  const response = await fetch(path, {
    method,
    signal,
    headers: { ...projectHeader, ...(isJson && { "Content-Type": "application/json" }), ...headers },
    body: isJson ? JSON.stringify(body) : body,
  }).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const fromProxy = { message: `The service answered ${response.status}. Try again in a moment.` };
  throw new ApiError(response.status, error ?? fromProxy, Number(response.headers.get("Retry-After")));
}

let renewal;

/** Gets a new access token. Callers at the same time share one request. */
export function renewSession() {
  return (renewal ??= send("POST", "/v1/auth/refresh").finally(() => (renewal = undefined)));
}

/** The Response, if it is a success. */
export async function request(...what) {
  try {
    return await send(...what);
  } catch (error) {
    if (error.code !== "token_expired") throw error;
    await renewSession();
    return send(...what);
  }
}

export async function call(...what) {
  const response = await request(...what);
  return response.json().catch((error) => {
    throw error.name === "AbortError" ? error : unreachable();
  });
}

/** Each server-sent event. `data` is its text. A connection that breaks throws an ApiError. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ; ) {
      const { done, value } = await reader.read();
      if (done) return;
      const blocks = (rest + value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks) {
        const fields = {};
        for (const [, name, text] of block.matchAll(/(?<=^|\n)(event|id|data): ?([^\n]*)/g)) {
          fields[name] = name in fields ? `${fields[name]}\n${text}` : text;
        }
        if ("data" in fields) yield fields;
      }
    }
  } catch (error) {
    throw error.name === "AbortError" ? error : unreachable();
  } finally {
    reader.cancel().catch(() => {});
  }
}
