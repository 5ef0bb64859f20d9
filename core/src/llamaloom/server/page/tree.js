// A conversation is a tree. `messages` has those of every branch, oldest first, each with an `id`
// and its `parent`'s, which is null for a first message. Messages with one parent are versions of
// each other. `leaf` is the id of the last message of the branch that is shown.

import { newId } from "./format.js";

/** The messages that are shown, in order. */
export function branch({ messages, leaf }) {
  const path = [];
  let wanted = leaf;
  for (const message of messages.toReversed()) {
    if (message.id !== wanted) continue;
    path.push(message);
    wanted = message.parent;
  }
  return path.reverse();
}

/** The versions that follow each message, by its id. */
export const children = ({ messages }) => Map.groupBy(messages, ({ parent }) => parent);

/** Adds a message, and shows it as the last. */
export function add(conversation, fields, parent = conversation.leaf) {
  const message = { ...fields, id: newId(), parent };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  return message;
}

/** Shows a message, and then the newest version of each that follows. */
export function show(conversation, id) {
  const following = children(conversation);
  while (following.has(id)) id = following.get(id).at(-1).id;
  conversation.leaf = id;
}

/**
 * Removes one of several versions with all that follows it, and shows its neighbour. An only
 * version goes with the rest of its turn, and later turns stay.
 */
export function remove(conversation, message) {
  const versions = children(conversation).get(message.parent);
  const index = versions.indexOf(message);
  const neighbour = versions[index - 1] ?? versions[index + 1];
  const gone = new Set([message.id]);
  for (const other of conversation.messages) {
    if (!gone.has(other.parent)) continue;
    if (neighbour || other.role !== "user") gone.add(other.id);
    else other.parent = message.parent;
  }
  conversation.messages = conversation.messages.filter(({ id }) => !gone.has(id));
  if (gone.has(conversation.leaf)) show(conversation, neighbour ? neighbour.id : message.parent);
}
