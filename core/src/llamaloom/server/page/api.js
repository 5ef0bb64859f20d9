// The server's HTTP API. Addresses are relative, since the server may be under a path prefix.
// What the page asks on its own goes to the routes under `page/`, which --rate-limit does not count.

import { apiKey } from "./preferences.js";

class ApiError extends Error {
  /** `details` is the `error` object of the response. */
  constructor(message, status, details = {}) {
    super(message);
    this.status = status;
    this.details = details;
  }
}

/** Bytes in a request, as last learnt. */
export let maxBody = Infinity;

export function overLimit(size) {
  const needed = Math.ceil((10 * size) / 2 ** 20) / 10;
  return `The request would be ${needed} MiB, and the server takes ${maxBody / 2 ** 20} MiB (--max-body).`;
}

async function request(path, body, signal) {
  const text = JSON.stringify(body);
  // The server refuses before it has read everything, which a browser may take for a lost connection.
  const size = new TextEncoder().encode(text).length;
  if (size > maxBody) throw new ApiError(`${overLimit(size)} Shorten the chat with Edit, or start a new one.`, 413);
  const headers = {};
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: text, headers, signal };
  const response = await fetch(path, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError("The server cannot be reached.", 0);
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(error?.message ?? `The server answered with status ${response.status}.`, response.status, error);
}

const json = async (...args) => (await request(...args)).json();

export const health = () => request("health");
export async function learnLimits() {
  maxBody = (await json("page/limits")).max_body;
}
export async function models() {
  const { models } = await json("page/v1/models");
  return models.filter((one) => one.capabilities.includes("completion")).map(({ name }) => name);
}
export const tools = () => json("page/mcp/tools");
export const callTool = (name, args, signal) => json("mcp/call", { name, arguments: args }, signal);

/** Without `load`, null for a model that is not loaded: asking loads it, and may unload another. */
export function props(model, { load = false } = {}) {
  return json(`${load ? "" : "page/"}props?model=${encodeURIComponent(model)}`);
}

export const defaults = async (model) => (await props(model))?.default_generation_settings?.params ?? {};

/** Yields the chunks of a chat completion. */
export async function* complete(body, signal) {
  const streamed = { ...body, stream: true, timings_per_token: true };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection ended before the answer did.", 0);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, 500, chunk.error);
      yield chunk;
    }
  }
}
