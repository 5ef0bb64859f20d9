// The format of a conversation: {version, id, revision, title, updated, messages, leaf, contextStart}.
// tree.js explains `messages` and `leaf`. Versions 1 and 2 have one branch, and no ids in it.

export const VERSION = 3;

// `crypto.randomUUID` is absent on plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  return { version: VERSION, id: newId(), revision: 0, title: "", updated: 0, messages: [], leaf: null };
}

export const isText = (value) => typeof value === "string";
const isCall = (call) => isText(call?.function?.name) && isText(call.function.arguments);
const isImage = (image) => isText(image?.id) && isText(image.name);
const isFile = (file) => isText(file?.name) && isText(file.text);
const allOf = (list, test) => Array.isArray(list) && list.every(test);

export function isMessage(message) {
  return (
    ["user", "assistant", "tool"].includes(message?.role) &&
    isText(message.content) &&
    isText(message.reasoning_content ?? "") &&
    allOf(message.tool_calls ?? [], isCall) &&
    allOf(message.images ?? [], isImage) &&
    allOf(message.files ?? [], isFile)
  );
}

/** Each parent comes before its children, so there is no cycle. */
function isTree({ messages, leaf }) {
  const seen = new Set([null]);
  const isNode = ({ id, parent }) => isText(id) && !seen.has(id) && seen.has(parent) && seen.add(id);
  return messages.every(isNode) && seen.has(leaf) && (leaf !== null || !messages.length);
}

/** The record in today's version. Null if it is damaged, or of a later one. */
export function upgraded(record) {
  if (!isText(record?.title) || !allOf(record.messages, isMessage)) return null;
  if (record.version === VERSION) return isTree(record) ? record : null;
  if (![1, 2].includes(record.version)) return null;
  const link = (message, index) => ({ ...message, id: `${index}`, parent: index ? `${index - 1}` : null });
  const messages = record.messages.map(link);
  return { ...record, version: VERSION, messages, leaf: messages.at(-1)?.id ?? null };
}
