// Draws the messages of the open conversation.

import { callView } from "./call.js";
import { button, byId, copyButton, element, fitHeight, hint, patch, submitOnEnter } from "./dom.js";
import { fileList } from "./files.js";
import { gallery } from "./gallery.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Reached the token limit", interrupted: "Stopped" };
const scroller = byId("scroller");
const unfolded = new WeakSet();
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

export function drawTranscript(chat) {
  following ||= chat !== shown || chat.busy;
  shown = chat;
  const views = { user: questionView, assistant: answerView };
  const nodes = chat.messages.map((message, index) => views[message.role]?.(chat, message, index));
  const hadFocus = byId("transcript").contains(document.activeElement);
  byId("transcript").replaceChildren(element("div", {}, [...nodes, endView(chat)]));
  byId("welcome").hidden = chat.messages.length > 0;
  if (hadFocus) scroller.focus({ preventScroll: true });
  follow();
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

function questionView(chat, message, index) {
  const edit = button("Edit", () => {
    node.replaceChildren(editor(chat, message, index, close));
    const textarea = node.querySelector("textarea");
    fitHeight(textarea);
    textarea.focus();
  });
  const close = () => {
    node.replaceChildren(...parts());
    edit.focus();
  };
  edit.disabled = chat.busy;
  const hasText = message.content.trim() !== "";
  const parts = () =>
    [
      gallery(message.images),
      fileList(message.files),
      hasText && element("div", { className: "bubble", dir: "auto" }, [message.content]),
      element("footer", {}, [hasText && copyButton(() => message.content), edit]),
    ].filter(Boolean);
  const node = element("article", { className: "user", ariaLabel: "You" }, parts());
  return node;
}

function editor(chat, message, index, close) {
  const textarea = element("textarea", {
    value: message.content,
    ariaLabel: "Edited message",
    dir: "auto",
    oninput: () => fitHeight(textarea),
    onkeydown: (event) => event.key === "Escape" && !event.isComposing && close(),
  });
  submitOnEnter(textarea);
  let images = message.images ?? [];
  const remove = (image) => {
    images = images.filter((other) => other !== image);
    kept.replaceChildren(gallery(images, remove) ?? "");
    textarea.focus();
  };
  const kept = element("div", {}, [gallery(images, remove)]);
  const onsubmit = (event) => {
    event.preventDefault();
    if (textarea.value.trim() || images.length) chat.edit(index, { content: textarea.value, images });
  };
  return element("form", { onsubmit }, [
    kept,
    textarea,
    element("div", { className: "buttons" }, [
      element("span", { className: "hint spacer" }, ["Replaces everything after it."]),
      button("Cancel", close, ""),
      element("button", { className: "primary" }, ["Resend"]),
    ]),
  ]);
}

function answerView(chat, message, index) {
  const last = index === chat.messages.length - 1;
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
    speed.textContent = [!live && ENDINGS[message.finish], ...figures(message.timings)]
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

  const calls = (message.tool_calls ?? []).map((call, number) =>
    callView(chat, call, chat.messages[index + 1 + number]),
  );
  const footer = element("footer", {}, [
    !live && message.content && copyButton(() => message.content),
    last && !live && button("Regenerate", () => chat.regenerate()),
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
  return element("div", { className: "buttons ending" }, [
    chat.error ? element("p", { className: "error" }, [chat.error.message]) : hint("No answer yet."),
    unanswered && button("Try again", () => chat.regenerate(), ""),
  ]);
}
