// Saved conversations: one IndexedDB record each, as format.js describes it. A record that has a
// later version, or is damaged, is never written or deleted. Earlier pages keep to that too.
//
// An image's `url` is a record of its own, {id: [conversation's id, image's id], url}, since
// a conversation is written and read every few seconds of an answer. Those keys sort
// after any text. Sharing the store spares the database an upgrade, which a full disk could refuse.

import { isText, newId, upgraded } from "./format.js";
import { SCOPE } from "./preferences.js";

const STORE = "conversations";
const otherTabs = new BroadcastChannel(SCOPE);
let database;

/** The listener gets the id of what changed, or null if that may be anything. */
export function onChangeElsewhere(listener) {
  otherTabs.onmessage = ({ data }) => listener(data);
}

/** Null for one that is not ours to read. An image's address comes only from `loadImages`. */
function read(record) {
  const conversation = upgraded(record);
  return conversation && imagesOf(conversation).every((image) => !("url" in image)) ? conversation : null;
}

export const imagesOf = ({ messages }) => messages.flatMap(({ images }) => images ?? []);
const imageKeys = (id) => IDBKeyRange.bound([id], [id, []]);

function withoutUrls({ images, ...message }) {
  return images?.length ? { ...message, images: images.map(({ url, ...image }) => image) } : message;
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
  return value;
}

export async function loadAll() {
  const beforeImages = IDBKeyRange.upperBound([], true);
  const records = await transact("readonly", (store) => result(store.getAll(beforeImages)));
  const conversations = records.map(read).filter(Boolean);
  return { conversations, unreadable: records.length - conversations.length };
}

export const load = async (id) => read(await transact("readonly", (store) => result(store.get(id))));

/** Gives each image its `url`, if that is still stored. */
export async function loadImages(conversation) {
  const absent = imagesOf(conversation).filter(({ url }) => !url);
  if (!absent.length) return;
  const load = async (store, image) => {
    const url = (await result(store.get([conversation.id, image.id])))?.url;
    if (isText(url) && url.startsWith("data:image/")) image.url = url;
  };
  await transact("readonly", (store) => Promise.all(absent.map((image) => load(store, image))));
}

async function put(store, conversation) {
  const { id, messages } = conversation;
  const unused = new Set((await result(store.getAllKeys(imageKeys(id)))).map((key) => key[1]));
  // The versions of a question share their images.
  const urls = new Map();
  for (const image of imagesOf(conversation)) urls.set(image.id, image.url ?? urls.get(image.id));
  for (const [image, url] of urls) if (!unused.delete(image) && url) store.put({ id: [id, image], url });
  for (const image of unused) store.delete([id, image]);
  store.put({ ...conversation, messages: messages.map(withoutUrls) });
}

/** False if another tab has deleted it. If one has changed it, it continues under a new id. */
export async function save(conversation) {
  await loadImages(conversation);
  const changes = await transact("readwrite", async (store) => {
    const { id, title, revision } = conversation;
    const saved = await result(store.get(id));
    if (!saved && revision) return null;
    const diverged = saved && (!read(saved) || saved.revision !== revision);
    const changes = { revision: revision + 1, ...(diverged && { id: newId(), title: `${title} (copy)` }) };
    await put(store, { ...conversation, ...changes });
    return changes;
  });
  if (!changes) return false;
  Object.assign(conversation, changes);
  otherTabs.postMessage(conversation.id);
  return true;
}

/** Adds all of them or none. Their ids must be new. */
export async function addAll(conversations) {
  await transact("readwrite", (store) => Promise.all(conversations.map((one) => put(store, { ...one, revision: 1 }))));
  otherTabs.postMessage(null);
}

export async function remove(id) {
  await transact("readwrite", async (store) => {
    if (!read(await result(store.get(id)))) return;
    store.delete(id);
    store.delete(imageKeys(id));
  });
  otherTabs.postMessage(id);
}
