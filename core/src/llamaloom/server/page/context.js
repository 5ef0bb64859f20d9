// Which messages the model is given. `contextStart` is the id of the first, once the user has
// agreed to leave out the oldest turns. It has no effect on a branch that lacks that message.

import { branch } from "./tree.js";

// A rough cost of an image, in characters of text.
const IMAGE_SIZE = 2000;

/** The request was too large for the model's context, or for `--max-body`. */
export const isOverflow = (error) => error?.details?.code === "context_length_exceeded" || error?.status === 413;

export function inContext(conversation, messages = branch(conversation)) {
  return messages.slice(Math.max(0, messages.findIndex(({ id }) => id === conversation.contextStart)));
}

function size({ content, images, files, tool_calls }) {
  return JSON.stringify([content, files, tool_calls]).length + IMAGE_SIZE * (images?.length ?? 0);
}

/**
 * The question from which the rest should fill half of the context, or else the last one. Undefined
 * if there is one turn. That gives the answer room, and keeps the server's prefix cache of use.
 */
export function laterStart(messages, error) {
  const { n_ctx, n_prompt_tokens } = error?.details ?? {};
  let left = messages.reduce((sum, message) => sum + size(message), 0);
  const half = (left / 2) * Math.min(1, n_ctx / n_prompt_tokens || 1);
  let start;
  for (const [index, message] of messages.entries()) {
    if (index && message.role === "user") {
      start = message;
      if (left <= half) break;
    }
    left -= size(message);
  }
  return start;
}
