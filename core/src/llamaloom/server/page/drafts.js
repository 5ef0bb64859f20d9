// Unsent messages, {version, text, images, files}, by conversation. They are in `sessionStorage`,
// so each tab has its own, and in memory too, since that may be full or blocked.

import { SCOPE } from "./preferences.js";

const VERSION = 1;
const EMPTY = { text: "", images: [], files: [] };
const inMemory = new Map();
const unstored = new Set();
const key = (id) => `${SCOPE}:draft:${id}`;

/** Whether a reload would lose anything. */
export const anyUnstored = () => unstored.size > 0;

export function load(id) {
  try {
    const draft = inMemory.get(id) ?? JSON.parse(sessionStorage.getItem(key(id)));
    return draft?.version === VERSION ? draft : EMPTY;
  } catch {
    return EMPTY;
  }
}

export function save(id, { text, images, files } = EMPTY) {
  const draft = { version: VERSION, text, images: [...images], files: [...files] };
  const empty = !(text || images.length || files.length);
  inMemory.set(id, draft);
  unstored.delete(id);
  if (store(id, empty ? null : draft) || empty) return;
  unstored.add(id);
  store(id, { ...draft, ...EMPTY, text });
}

function store(id, draft) {
  try {
    if (draft) sessionStorage.setItem(key(id), JSON.stringify(draft));
    else sessionStorage.removeItem(key(id));
    return true;
  } catch {
    return false;
  }
}
