// Finds conversations that have every word of a query, in the title or in any branch.

const patterns = (query) =>
  (query.match(/\S+/g) ?? []).map((word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu"));

function has({ content, files }, pattern) {
  return pattern.test(content) || files?.some(({ name, text }) => pattern.test(name) || pattern.test(text));
}

export function search(conversations, query) {
  const words = patterns(query);
  return conversations.filter(({ title, messages }) =>
    words.every((word) => word.test(title) || messages.some((message) => has(message, word))),
  );
}

/** The first of the messages that has every word. */
export function findMessage(messages, query) {
  const words = patterns(query);
  return words.length ? messages.find((message) => words.every((word) => has(message, word))) : undefined;
}
