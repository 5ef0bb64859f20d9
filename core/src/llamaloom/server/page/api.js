// The server's HTTP API. Addresses are relative, since the server may be under a path prefix.

import { apiKey } from "./preferences.js";

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, body, signal) {
  const headers = {};
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError("The server cannot be reached.", 0);
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new ApiError(message ?? `The server answered with status ${response.status}.`, response.status);
}

const json = async (...args) => (await request(...args)).json();

export const health = () => request("health");
export async function models() {
  const { models } = await json("v1/models");
  return models.filter((one) => one.capabilities.includes("completion")).map(({ name }) => name);
}
export const tools = () => json("mcp/tools");
export const callTool = (name, args, signal) => json("mcp/call", { name, arguments: args }, signal);

/** None for a model that is not loaded: asking would load it, and might unload another. */
export async function defaults(model) {
  const { data } = await json("v1/models");
  if (data.find(({ id }) => id === model)?.status.value !== "loaded") return {};
  const props = await json(`props?model=${encodeURIComponent(model)}`);
  return props.default_generation_settings?.params ?? {};
}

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
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
