// One conversation and what can be done to it. It touches no element.
//
// Messages are OpenAI's, with `model`, `timings`, `finish` and `outcome` added for display. A tool
// call waits for approval for as long as no tool message follows it, so that survives a reload.
// `content` is always text: a question's `images` join it only in a request.

import * as api from "./api.js";
import { withFiles } from "./files.js";
import { withImages } from "./images.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 2000;
const DENIED = "The user did not allow this tool call.";
const INTERRUPTED = "The call was interrupted. It may or may not have had its effect.";

export class Chat {
  error = null;
  saveError = null;
  #abort = null;
  #saving = Promise.resolve();
  #writes = 0;
  #deleted = false;

  /** `host` gives `options()` for a request, and hears `changed`, `streamed`, `saved`, `failed`. */
  constructor(conversation, host) {
    this.conversation = conversation;
    this.host = host;
  }

  get messages() {
    return this.conversation.messages;
  }

  get busy() {
    return this.#abort !== null;
  }

  /** Whether it holds anything that the store does not. */
  get ahead() {
    return this.busy || this.#writes > 0 || this.saveError !== null;
  }

  get pendingCall() {
    const index = this.messages.findLastIndex(({ role }) => role !== "tool");
    return this.messages[index]?.tool_calls?.[this.messages.length - 1 - index];
  }

  /** Gives all its images. One that cannot be read has no `url`, which a request reports. */
  async loadImages() {
    await store.loadImages(this.conversation).catch(() => {});
    return store.imagesOf(this.conversation);
  }

  send(message) {
    while (this.pendingCall) this.#resolve(DENIED, "denied");
    this.messages.push({ role: "user", ...message });
    const title = message.content.trim() || (message.images?.[0] ?? message.files[0]).name;
    this.conversation.title ||= [...title.replace(/\s+/g, " ")].slice(0, 60).join("");
    this.save();
    return this.#run((signal) => this.#answer(signal));
  }

  edit(index, changes) {
    const [message] = this.messages.splice(index);
    if (index === 0) this.conversation.title = "";
    return this.send({ ...message, ...changes });
  }

  /** Answers again after the last question or tool result, so no tool runs twice. */
  regenerate() {
    while (this.pendingCall && this.messages.at(-1).role === "tool") this.#resolve(DENIED, "denied");
    return this.#run(async (signal) => {
      const old = this.messages.at(-1).role === "assistant" ? this.messages.pop() : null;
      const length = this.messages.length;
      try {
        await this.#answer(signal);
      } finally {
        if (old && this.messages.length === length) this.messages.push(old);
      }
    });
  }

  deny(reason = DENIED) {
    this.#resolve(reason, "denied");
    return this.#run((signal) => this.#answer(signal));
  }

  allow(args) {
    const { name } = this.pendingCall.function;
    // Saved before the call, so that a reload in the middle cannot offer to run it again.
    const result = this.#resolve(INTERRUPTED, "interrupted");
    return this.#run(async (signal) => {
      await this.save();
      try {
        const { content, is_error } = await api.callTool(name, args, signal);
        Object.assign(result, { content, outcome: is_error ? "failed" : "done" });
      } catch (error) {
        if (!error.status) throw error;
        Object.assign(result, { content: error.message, outcome: "failed" });
      }
      this.save();
      await this.#answer(signal);
    });
  }

  stop() {
    this.#abort?.abort();
  }

  async delete() {
    this.#deleted = true;
    this.stop();
    await this.#saving;
    await store.remove(this.conversation.id);
    this.saveError = null;
  }

  #resolve(content, outcome) {
    const message = { role: "tool", tool_call_id: this.pendingCall.id, content, outcome };
    this.messages.push(message);
    return message;
  }

  async #run(work) {
    const { signal } = (this.#abort = new AbortController());
    this.error = null;
    this.conversation.updated = Date.now();
    this.host.changed(this);
    try {
      await work(signal);
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
    this.#abort = null;
    if (this.#deleted) return;
    this.save();
    this.host.changed(this);
    if (this.error) this.host.failed(this.error);
  }

  async #answer(signal) {
    if (this.pendingCall) return;
    const asked = [...this.messages];
    const reply = { role: "assistant", content: "", finish: "interrupted" };
    const calls = [];
    this.messages.push(reply);
    this.host.changed(this);
    let saved = Date.now();
    try {
      await this.loadImages();
      const history = asked.map(forModel);
      const { system, ...options } = await this.host.options();
      if (system) history.unshift({ role: "system", content: system });
      reply.model = options.model;
      for await (const chunk of api.complete({ ...options, messages: history }, signal)) {
        absorb(chunk, reply, calls);
        this.host.streamed(this);
        if (Date.now() - saved > SAVE_EVERY_MS) {
          saved = Date.now();
          this.save();
        }
      }
      // Only now, so that half a call is never offered.
      if (calls.length) reply.tool_calls = calls.filter(Boolean);
    } catch (error) {
      if (!reply.content && !reply.reasoning_content) this.messages.pop();
      throw error;
    }
  }

  save() {
    this.#writes++;
    return (this.#saving = this.#saving.then(async () => {
      try {
        if (!this.#deleted) await store.save(this.conversation);
        this.saveError = null;
      } catch (error) {
        this.saveError = error;
      }
      this.#writes--;
      this.host.saved(this);
    }));
  }
}

function forModel({ role, content, images, files, reasoning_content, tool_calls, tool_call_id }) {
  return { role, content: withImages(withFiles(content, files), images), reasoning_content, tool_calls, tool_call_id };
}

function absorb(chunk, reply, calls) {
  const { delta, finish_reason } = chunk.choices?.[0] ?? {};
  if (chunk.timings) reply.timings = chunk.timings;
  if (finish_reason) reply.finish = finish_reason;
  for (const field of ["content", "reasoning_content"]) {
    if (delta?.[field]) reply[field] = (reply[field] ?? "") + delta[field];
  }
  for (const part of delta?.tool_calls ?? []) {
    const call = (calls[part.index] ??= { type: "function", function: { name: "", arguments: "" } });
    call.id ??= part.id;
    call.function.name += part.function?.name ?? "";
    call.function.arguments += part.function?.arguments ?? "";
  }
}
