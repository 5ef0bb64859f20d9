// The card for one tool call: what it would do, the question, and then the result.

import { button, element, hint } from "./dom.js";
import { findTool } from "./tools.js";

const OUTCOMES = { done: "Result", failed: "Failed", denied: "Not run", interrupted: "Interrupted" };

export function callView(chat, call, result) {
  const { name, arguments: text } = call.function;
  const tool = findTool(name);
  const args = parse(text);
  const title = tool ? [code(tool.tool), " on ", code(tool.server)] : [code(name)];
  return element("section", { className: "call", ariaLabel: "Tool call" }, [
    element("p", {}, ["Tool ", ...title]),
    element("pre", {}, [visible(args ? JSON.stringify(args, null, 2) : text)]),
    result ? resultView(chat, result) : question(chat, call, args),
  ]);
}

const code = (text) => element("code", {}, [visible(text)]);

/** Spells out characters that could hide or reorder what the user is asked to approve. */
function visible(text) {
  return text.replace(/\p{Cf}/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}

function parse(text) {
  // A double would round a 64-bit id.
  const exact = (_, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
  try {
    return /^\s*(?:\{|$)/.test(text) ? JSON.parse(text.trim() || "{}", exact) : null;
  } catch {
    return null;
  }
}

function question(chat, call, args) {
  if (chat.busy || call !== chat.pendingCall) return hint("Waits for the call above.");
  const problem = "The arguments are not a JSON object.";
  // The next call's button can take this one's place between the clicks of a double click.
  const allow = ({ detail }) => detail < 2 && chat.allow(args);
  const choices = args
    ? [button("Deny", () => chat.deny(), ""), button("Allow", allow, "primary")]
    : [button("Tell the model", () => chat.deny(problem), "")];
  const label = element("span", { className: "spacer" }, [args ? "Run this call?" : problem]);
  return element("div", { className: "buttons" }, [label, ...choices]);
}

function resultView(chat, result) {
  const running = chat.busy && result === chat.messages.at(-1) && result.outcome === "interrupted";
  if (running) return hint("Running…");
  return element("details", { open: result.outcome === "failed" }, [
    element("summary", {}, [OUTCOMES[result.outcome]]),
    element("pre", {}, [result.content]),
  ]);
}
