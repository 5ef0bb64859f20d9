// One conversation and what can be done to it. It touches no element.
//
// Messages are OpenAI's, with `model`, `timings`, `finish` and `outcome` added for display. A tool
// call waits for approval for as long as no tool message follows it, so that survives a reload.
// `content` is always text: a question's `images` join it only in a request.

import * as api from "./api.js";
import { inContext, isOverflow, laterStart } from "./context.js";
import { withFiles } from "./files.js";
import { withImages } from "./images.js";
import * as store from "./store.js";
import * as tree from "./tree.js";

const SAVE_EVERY_MS = 2000;
const DENIED = "The user did not allow this tool call.";
const INTERRUPTED = "The call was interrupted. It may or may not have had its effect.";

export class Chat {
  error = null;
  saveError = null;
  deleted = false;
  #abort = null;
  #saving = Promise.resolve();
  #writes = 0;
  // The last request for an answer: the messages that it was given, and how to make it again.
  #request = null;

  /** `host` gives a request's `options()`, and hears `changed`, `edited`, `streamed`, `saved`, `failed`. */
  constructor(conversation, host) {
    this.conversation = conversation;
    this.host = host;
  }

  /** Of the branch that is shown. */
  get messages() {
    return tree.branch(this.conversation);
  }

  get busy() {
    return this.#abort !== null;
  }

  /** Whether it holds anything that the store does not. */
  get ahead() {
    return this.busy || this.#writes > 0 || this.saveError !== null;
  }

  get pendingCall() {
    const { messages } = this;
    const index = messages.findLastIndex(({ role }) => role !== "tool");
    return messages[index]?.tool_calls?.[messages.length - 1 - index];
  }

  /** Whether the last request was too large, and has turns that could be left out. */
  get canShorten() {
    if (!this.#request || !isOverflow(this.error)) return false;
    return laterStart(inContext(this.conversation, this.#request.asked), this.error) !== undefined;
  }

  /** Loads all its images, and gives those that a request has. One that cannot be read has no `url`. */
  async loadImages() {
    await store.loadImages(this.conversation).catch(() => {});
    return store.imagesOf({ messages: inContext(this.conversation) });
  }

  send(fields) {
    while (this.pendingCall) this.#resolve(DENIED, "denied");
    return this.#ask(fields, this.conversation.leaf);
  }

  /** Asks a new version of a question. */
  edit(message, changes) {
    return this.#ask({ ...message, ...changes }, message.parent);
  }

  /** Answers again after the last question or tool result, so no tool runs twice. */
  regenerate() {
    while (this.pendingCall && this.messages.at(-1).role === "tool") this.#resolve(DENIED, "denied");
    const last = this.messages.at(-1);
    return this.#run((signal) => this.#answer(signal, { replaced: last.role === "assistant" ? last : null }));
  }

  /** Goes on with the last answer, which was cut. */
  continue() {
    return this.#run((signal) => this.#answer(signal, { continued: this.messages.at(-1) }));
  }

  /** Makes the request that was too large again, without the oldest turns. */
  shorten() {
    const { how } = this.#request;
    return this.#run((signal) => this.#answer(signal, { ...how, shorten: true }));
  }

  /** For an answer that ran out of room while reasoning. */
  regenerateShortened() {
    this.conversation.contextStart = laterStart(inContext(this.conversation)).id;
    return this.regenerate();
  }

  includeAll() {
    this.#change(() => delete this.conversation.contextStart);
  }

  showVersion(message) {
    this.#change(() => tree.show(this.conversation, message.id));
  }

  deleteMessage(message) {
    this.#change(() => tree.remove(this.conversation, message));
  }

  rename(title) {
    this.conversation.title = title;
    this.save();
    this.host.edited(this);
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
    this.deleted = true;
    this.stop();
    await this.#saving;
    await store.remove(this.conversation.id);
    this.saveError = null;
  }

  #ask(fields, parent) {
    this.#retitle(() => tree.add(this.conversation, { role: "user", ...fields }, parent));
    this.save();
    return this.#run((signal) => this.#answer(signal));
  }

  #change(action) {
    this.error = null;
    this.#retitle(action);
    if (this.messages.length) this.save();
    this.host.edited(this);
  }

  /** The title follows the first message, unless the user has chosen one. */
  #retitle(action) {
    const { title } = this.conversation;
    const automatic = !title || title === titleOf(this.messages[0]);
    action();
    if (automatic) this.conversation.title = titleOf(this.messages[0]) || title || "Untitled";
  }

  #resolve(content, outcome) {
    return tree.add(this.conversation, { role: "tool", tool_call_id: this.pendingCall.id, content, outcome });
  }

  async #run(work) {
    const { signal } = (this.#abort = new AbortController());
    this.error = this.#request = null;
    this.conversation.updated = Date.now();
    this.host.changed(this);
    try {
      await work(signal);
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
    this.#abort = null;
    if (this.deleted) return;
    this.save();
    this.host.changed(this);
    if (this.error) this.host.failed(this.error);
  }

  /** The answer is new, or a version of the one `replaced`, or more of the one `continued`. */
  async #answer(signal, how = {}) {
    const { replaced, continued } = how;
    if (this.pendingCall && !replaced) return;
    const { conversation } = this;
    const { leaf, contextStart } = conversation;
    const asked = replaced ? this.messages.slice(0, -1) : this.messages;
    // Once the user has agreed to leave out turns, more are left out as needed.
    const shorten = how.shorten || inContext(conversation, asked).length < asked.length;
    const fresh = { role: "assistant", content: "", finish: "interrupted" };
    const reply = continued ?? tree.add(conversation, fresh, replaced ? replaced.parent : leaf);
    this.#request = { asked, how };
    try {
      for (;;) {
        this.host.changed(this);
        const given = inContext(conversation, asked);
        try {
          return await this.#stream(given, reply, signal);
        } catch (error) {
          const start = shorten && isOverflow(error) && laterStart(given, error);
          if (!start) throw error;
          conversation.contextStart = start.id;
        }
      }
    } catch (error) {
      if (isOverflow(error)) {
        // The last turn is too large by itself, so leaving out the others gained nothing.
        this.#request.asked = inContext(conversation, asked);
        conversation.contextStart = contextStart;
      }
      if (!continued && !reply.content && !reply.reasoning_content) {
        conversation.messages.pop();
        conversation.leaf = leaf;
      }
      throw error;
    }
  }

  async #stream(given, reply, signal) {
    await this.loadImages();
    const messages = given.map(forModel);
    const { system, ...options } = await this.host.options();
    if (system) messages.unshift({ role: "system", content: system });
    if (given.at(-1) === reply) options.continue_final_message = true;
    else if (given.at(-1)?.role === "assistant") options.continue_final_message = false;
    const earlier = reply.timings?.predicted_n ?? 0;
    const calls = [];
    let saved = Date.now();
    for await (const chunk of api.complete({ ...options, messages }, signal)) {
      reply.model = options.model;
      absorb(chunk, reply, calls);
      if (chunk.timings) reply.timings = { ...chunk.timings, predicted_n: earlier + chunk.timings.predicted_n };
      this.host.streamed(this);
      if (Date.now() - saved > SAVE_EVERY_MS) {
        saved = Date.now();
        this.save();
      }
    }
    // Only now, so that half a call is never offered.
    if (calls.length) reply.tool_calls = calls.filter(Boolean);
  }

  save() {
    this.#writes++;
    return (this.#saving = this.#saving.then(async () => {
      try {
        if (!this.deleted && !(await store.save(this.conversation))) {
          this.deleted = true;
          this.stop();
        }
        this.saveError = null;
      } catch (error) {
        this.saveError = error;
      }
      this.#writes--;
      this.host.saved(this);
    }));
  }
}

function titleOf(message) {
  const text = message?.content.trim() || (message?.images?.[0] ?? message?.files?.[0])?.name || "";
  return [...text.replace(/\s+/g, " ")].slice(0, 60).join("");
}

function forModel({ role, content, images, files, reasoning_content, tool_calls, tool_call_id }) {
  return { role, content: withImages(withFiles(content, files), images), reasoning_content, tool_calls, tool_call_id };
}

function absorb(chunk, reply, calls) {
  const { delta, finish_reason } = chunk.choices?.[0] ?? {};
  if (finish_reason) reply.finish = finish_reason;
  else if (delta) reply.finish = "interrupted";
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
