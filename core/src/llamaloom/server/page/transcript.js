// Draws the messages of the open conversation.

import { callView } from "./call.js";
import { inContext, isOverflow, laterStart } from "./context.js";
import { button, byId, copyButton, element, fitHeight, hint, patch, submitOnEnter } from "./dom.js";
import { fileList } from "./files.js";
import { gallery } from "./gallery.js";
import { markdown } from "./markdown.js";
import { children } from "./tree.js";

const ENDINGS = new Map([
  ["length", "Reached the token limit"],
  ["interrupted", "Stopped"],
]);
const scroller = byId("scroller");
const unfolded = new WeakSet();
// The open editor of a question, which must outlive a redraw.
const editors = new WeakMap();
let articles = new Map();
let shown = null;
let following = true;
let lastTop = 0;
// Refreshes the last answer in place.
let refreshLast = () => {};
let scheduled = false;
let pause = 0;

scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  if (atEnd || scroller.scrollTop < lastTop) following = atEnd;
  lastTop = scroller.scrollTop;
});

function follow() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

// A phone's keyboard or a growing message box would otherwise cover the end.
new ResizeObserver(follow).observe(scroller);

export const isEditing = () => byId("transcript").querySelector("form") !== null;

export function drawTranscript(chat) {
  following ||= chat.conversation.id !== shown?.conversation.id || chat.busy;
  shown = chat;
  const { messages, conversation } = chat;
  const versions = children(conversation);
  const [start] = inContext(conversation, messages);
  const focused = byId("transcript").contains(document.activeElement) && document.activeElement;
  const views = { user: questionView, assistant: answerView };
  const view = (message, index) => views[message.role]?.(chat, message, versions.get(message.parent), messages, index);
  articles = new Map(messages.map((message, index) => [message, view(message, index)]));
  const nodes = messages.flatMap((message, index) => [index > 0 && message === start && contextLine(chat), articles.get(message)]);
  byId("transcript").replaceChildren(element("div", {}, [...nodes, endView(chat)]));
  byId("welcome").hidden = messages.length > 0;
  if (focused) (focused.isConnected ? focused : scroller).focus({ preventScroll: true });
  follow();
}

export function scrollTo(message) {
  following = false;
  articles.get(message)?.scrollIntoView({ block: "nearest" });
}

/** Drawing a long answer is put off in proportion to its cost, so that Stop stays responsive. */
export function drawStream() {
  if (scheduled) return;
  scheduled = true;
  setTimeout(() => {
    const start = performance.now();
    scheduled = false;
    refreshLast();
    follow();
    pause = Math.max(30, 4 * (performance.now() - start));
  }, pause);
}

function contextLine(chat) {
  const include = Object.assign(button("Include them", () => chat.includeAll()), { disabled: chat.busy });
  return element("div", { className: "context-line" }, [hint("The model no longer sees the messages above."), include]);
}

/** Steps through the versions of a message. Null if it has only one. */
function pager(chat, message, versions) {
  if (versions.length < 2) return null;
  const index = versions.indexOf(message);
  const step = (sign, ariaLabel, target) => {
    const go = () => {
      chat.showVersion(target);
      scrollTo(target);
      const buttons = [...(articles.get(target)?.querySelectorAll(".pager button:enabled") ?? [])];
      (buttons.find((node) => node.ariaLabel === ariaLabel) ?? buttons[0])?.focus();
    };
    return Object.assign(button(sign, go), { ariaLabel, title: ariaLabel, disabled: chat.busy || !target });
  };
  return element("span", { className: "pager hint" }, [
    step("‹", "Previous version", versions[index - 1]),
    `${index + 1} / ${versions.length}`,
    step("›", "Next version", versions[index + 1]),
  ]);
}

function deleteButton(chat, message, versions) {
  const alone = message.role === "user" ? "Delete this question and its answer?" : "Delete this answer?";
  const question = versions.length > 1 ? "Delete this version and all that follows it? The other versions stay." : alone;
  return Object.assign(button("Delete", () => confirm(question) && chat.deleteMessage(message)), { disabled: chat.busy });
}

function questionView(chat, message, versions) {
  const open = () => {
    editors.set(message, editor(chat, message));
    drawTranscript(chat);
    const textarea = editors.get(message).querySelector("textarea");
    fitHeight(textarea);
    textarea.focus();
  };
  const edit = Object.assign(button("Edit", open, "quiet edit"), { disabled: chat.busy });
  const hasText = message.content.trim() !== "";
  const properties = { className: "user", ariaLabel: "You" };
  if (editors.has(message)) return element("article", properties, [editors.get(message)]);
  return element("article", properties, [
    gallery(message.images),
    fileList(message.files),
    hasText && element("div", { className: "bubble", dir: "auto" }, [message.content]),
    element("footer", {}, [
      pager(chat, message, versions),
      hasText && copyButton(() => message.content),
      edit,
      deleteButton(chat, message, versions),
    ]),
  ]);
}

function editor(chat, message) {
  const close = () => {
    editors.delete(message);
    drawTranscript(chat);
    articles.get(message).querySelector(".edit").focus();
  };
  const textarea = element("textarea", {
    value: message.content,
    ariaLabel: "Edited message",
    dir: "auto",
    oninput: () => fitHeight(textarea),
    // A handler that returned false would cancel the key.
    onkeydown(event) {
      if (event.key === "Escape" && !event.isComposing) close();
    },
  });
  submitOnEnter(textarea);
  let { images = [], files = [] } = message;
  const lists = () => [gallery(images, remove), fileList(files, remove)].filter(Boolean);
  const remove = (attachment) => {
    [images, files] = [images, files].map((list) => list.filter((other) => other !== attachment));
    kept.replaceChildren(...lists());
    textarea.focus();
  };
  const kept = element("div", {}, lists());
  const onsubmit = (event) => {
    event.preventDefault();
    if (chat.busy || !(textarea.value.trim() || images.length || files.length)) return;
    editors.delete(message);
    chat.edit(message, { content: textarea.value, images, files });
  };
  return element("form", { onsubmit }, [
    kept,
    textarea,
    element("div", { className: "buttons" }, [
      element("span", { className: "hint spacer" }, ["The earlier version is kept."]),
      button("Cancel", close, ""),
      element("button", { className: "primary" }, ["Resend"]),
    ]),
  ]);
}

function answerView(chat, message, versions, messages, index) {
  const last = index === messages.length - 1;
  const live = last && chat.busy;
  const summary = element("summary");
  const thoughts = element("div", { className: "markdown" });
  const reasoning = element("details", { className: "reasoning" }, [summary, thoughts]);
  const body = element("div", { className: "markdown answer" });
  const speed = element("span", { className: "hint speed" });

  const refresh = () => {
    reasoning.hidden = !message.reasoning_content;
    patch(summary, [new Text(live && !message.content ? "Thinking…" : "Reasoning")]);
    if (reasoning.open) patch(thoughts, markdown(message.reasoning_content ?? ""));
    patch(body, markdown(message.content));
    speed.textContent = [!live && ENDINGS.get(message.finish), ...figures(message.timings)]
      .filter(Boolean)
      .join(" · ");
    speed.title = details(message);
  };
  reasoning.open = unfolded.has(message);
  reasoning.ontoggle = () => {
    unfolded[reasoning.open ? "add" : "delete"](message);
    refresh();
  };
  refresh();
  if (last) refreshLast = refresh;

  const resultAt = (place) => (messages[place]?.role === "tool" ? messages[place] : undefined);
  const calls = (message.tool_calls ?? []).map((call, number) => callView(chat, call, resultAt(index + 1 + number)));
  const cut = last && !live && ENDINGS.has(message.finish) && !calls.length;
  // Many chat templates leave reasoning out, so it cannot be continued, only begun with more room.
  const cramped = cut && !message.content && message.finish === "length" && laterStart(inContext(chat.conversation));
  const footer = element("footer", {}, [
    pager(chat, message, versions),
    !live && message.content && copyButton(() => message.content),
    cut && message.content && button("Continue", () => chat.continue()),
    last && !live && index > 0 && button("Regenerate", () => chat.regenerate()),
    cramped && button("Regenerate without the oldest turns", () => chat.regenerateShortened()),
    !live && deleteButton(chat, message, versions),
    speed,
  ]);
  const properties = { className: "assistant", ariaLabel: "Model", ariaBusy: String(live) };
  return element("article", properties, [reasoning, body, ...calls, footer]);
}

function figures(timings) {
  if (!timings?.predicted_n) return [];
  const rate = timings.predicted_per_second;
  return [`${timings.predicted_n} tokens`, rate && `${Number(rate).toFixed(1)} tokens/s`];
}

function details({ model, timings }) {
  const rate = Number(timings?.prompt_per_second).toFixed(1);
  const prompt = timings?.prompt_per_second && `Prompt: ${timings.prompt_n} tokens, ${rate} tokens/s`;
  return [model, prompt].filter(Boolean).join("\n");
}

function endView(chat) {
  const last = chat.messages.at(-1);
  const unanswered = last && last.role !== "assistant" && !chat.pendingCall;
  if (chat.busy || !(chat.error || unanswered)) return null;
  const ending = (...parts) => element("div", { className: "buttons ending" }, parts);
  const error = (text) => element("p", { className: "error" }, [text]);
  if (chat.canShorten) {
    const shorten = button("Go on without the oldest turns", () => chat.shorten(), "primary");
    const cause = chat.error.status === 413 ? chat.error.message : "The model's context is full.";
    return ending(error(`${cause} Turns that are left out stay on this page.`), shorten);
  }
  const advice = isOverflow(chat.error) ? " The last turn is too long by itself." : "";
  return ending(
    chat.error ? error(chat.error.message + advice) : hint("No answer yet."),
    unanswered && button("Try again", () => chat.regenerate(), ""),
  );
}
