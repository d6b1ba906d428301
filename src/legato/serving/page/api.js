// Requests to the server. Their URLs are relative, so that a proxy may serve it under any path.

/** Only ever in memory. */
let key = "";

/** The server refused a request, or failed at it. Without a status, the connection broke. */
export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export function setKey(text) {
  // A header cannot hold just any character. No key has a space, so the server refuses this one.
  key = text.trim().replace(/[^!-~]/g, " ?");
}

export function hasKey() {
  return key !== "";
}

/** "ok", "warming_up" or "stopping", or null if what answers is not the server. */
export async function health() {
  try {
    const response = await fetch("health", { signal: AbortSignal.timeout(10_000) });
    return (await response.json()).status;
  } catch {
    return null;
  }
}

export async function recognizers() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((model) => model.task === "automatic-speech-recognition").map(({ id }) => id);
}

export async function request(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(throwBroken);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `HTTP ${response.status} ${response.statusText}`;
  throw new ServerError(message, response.status);
}

/** The server-sent events of a response. Each is one line of JSON. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(throwBroken);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}

export function realtimeSocket(model) {
  const url = new URL("v1/realtime", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("model", model);
  // A subprotocol can hold no parentheses, which encodeURIComponent leaves as they are.
  const escaped = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${escaped}`] : [])]);
}

export function throwBroken() {
  throw new ServerError("the connection to the server broke");
}
