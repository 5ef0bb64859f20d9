// Saved conversations: one IndexedDB record each, {version, id, revision, title, updated, messages}.
// A record that has another version, or is not of this shape, is never written or deleted.

import { SCOPE } from "./preferences.js";

const VERSION = 1;
const STORE = "conversations";
const otherTabs = new BroadcastChannel(SCOPE);
let database;

// `crypto.randomUUID` is absent on plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  return { version: VERSION, id: newId(), revision: 0, title: "", updated: 0, messages: [] };
}

export function onChangeElsewhere(listener) {
  otherTabs.onmessage = listener;
}

const isText = (value) => typeof value === "string";
const isCall = (call) => isText(call?.function?.name) && isText(call.function.arguments);
const allOf = (list, test) => Array.isArray(list) && list.every(test);

function isMessage(message) {
  return (
    ["user", "assistant", "tool"].includes(message?.role) &&
    isText(message.content) &&
    isText(message.reasoning_content ?? "") &&
    allOf(message.tool_calls ?? [], isCall)
  );
}

function isReadable(record) {
  return record?.version === VERSION && isText(record.title) && allOf(record.messages, isMessage);
}

function open() {
  return (database ??= new Promise((resolve, reject) => {
    // With no version number, a database that a later page has upgraded still opens.
    const request = indexedDB.open(SCOPE);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onerror = () => {
      database = undefined;
      reject(request.error);
    };
    request.onsuccess = () => {
      request.result.onversionchange = request.result.onclose = () => {
        request.result.close();
        database = undefined;
      };
      resolve(request.result);
    };
  }));
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function transact(mode, work) {
  const transaction = (await open()).transaction(STORE, mode);
  // A full disk shows only when the transaction commits.
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("the write was aborted"));
  });
  const [value] = await Promise.all([work(transaction.objectStore(STORE)), committed]);
  if (mode === "readwrite") otherTabs.postMessage(null);
  return value;
}

export async function loadAll() {
  const records = await transact("readonly", (store) => result(store.getAll()));
  const conversations = records.filter(isReadable);
  return { conversations, unreadable: records.length - conversations.length };
}

/** If another tab has changed it meanwhile, it continues under a new id. */
export async function save(conversation) {
  const identity = await transact("readwrite", async (store) => {
    let { id, title, revision } = conversation;
    const saved = await result(store.get(id));
    if (saved && (!isReadable(saved) || saved.revision !== revision)) {
      id = newId();
      title += " (copy)";
    }
    const identity = { id, title, revision: revision + 1 };
    store.put({ ...conversation, ...identity });
    return identity;
  });
  Object.assign(conversation, identity);
}

export function remove(id) {
  return transact("readwrite", async (store) => {
    if (isReadable(await result(store.get(id)))) store.delete(id);
  });
}
