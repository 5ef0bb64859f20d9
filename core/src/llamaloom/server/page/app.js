// Joins the parts, and knows which conversation is open. The address's fragment holds its id.

import { clearProblems, setUpAttachments } from "./attachments.js";
import { Chat } from "./chat.js";
import { drawComposer, setUpComposer } from "./composer.js";
import { connect, requestOptions } from "./connection.js";
import { byId, showText } from "./dom.js";
import { setUpSettings } from "./settings.js";
import { drawSidebar, showDrawer } from "./sidebar.js";
import * as store from "./store.js";
import { drawStream, drawTranscript } from "./transcript.js";
import { learnVision, sees } from "./vision.js";

// Chats that are answering or unsaved stay here when another is opened.
const ahead = new Set();
let saved = { conversations: [], unreadable: 0 };
let readError = null;
let current;
let lastFragment;

const host = {
  options: requestOptions,
  streamed: (chat) => chat === current && drawStream(),
  // The server may have restarted with other models, or a key.
  failed: connect,
  changed(chat) {
    ahead.add(chat);
    // The answer may have loaded the model.
    if (!chat.busy && sees() === undefined) learnVision();
    if (chat !== current) return;
    draw();
    const done = chat.pendingCall ? "A tool call needs your approval." : "The answer has ended.";
    byId("announcer").textContent = chat.busy ? "Answering." : (chat.error?.message ?? done);
  },
  async saved(chat) {
    await reload();
    if (!chat.ahead) ahead.delete(chat);
    drawList();
  },
};

const aheadWith = (id) => [...ahead].find(({ conversation }) => conversation.id === id);
const savedWith = (id) => saved.conversations.find((conversation) => conversation.id === id);

async function reload() {
  try {
    saved = await store.loadAll();
    readError = null;
  } catch (error) {
    readError = error;
  }
}

function open(id) {
  const conversation = structuredClone(savedWith(id)) ?? store.newConversation();
  const chat = (current = aheadWith(id) ?? new Chat(conversation, host));
  clearProblems();
  draw();
  chat.loadImages().then((images) => images.length && chat === current && drawTranscript(chat));
}

async function remove(id) {
  const chat = aheadWith(id) ?? new Chat(savedWith(id), host);
  await chat.delete().catch((error) => alert(`It could not be deleted: ${error.message}`));
  ahead.delete(chat);
  for (const other of ahead) if (other.saveError) other.save();
  await reload();
  if (id === current.conversation.id) open();
  else drawList();
}

function draw() {
  drawTranscript(current);
  drawComposer(current.busy);
  drawList();
}

function drawList() {
  const { id, title, messages } = current.conversation;
  const all = [...saved.conversations, ...[...ahead].map(({ conversation }) => conversation)];
  const unique = new Map(all.map((conversation) => [conversation.id, conversation]));
  drawSidebar(unique.values(), { currentId: id, unreadable: saved.unreadable, remove });
  document.title = title ? `${title} · llamaloom` : "llamaloom";
  showText(byId("storage-notice"), storageProblem());
  // Only on a change: a click on a link sets the fragment some time before `hashchange` tells.
  const fragment = messages.length ? `#${id}` : "";
  if (fragment !== lastFragment) {
    history.replaceState(null, "", location.pathname + location.search + fragment);
    lastFragment = fragment;
  }
}

function storageProblem() {
  const error = [...ahead].find(({ saveError }) => saveError)?.saveError ?? readError;
  if (!error) return "";
  return error.name === "QuotaExceededError"
    ? "Not saved: the browser's storage is full. Delete old conversations to make room."
    : `Conversations cannot be saved in this browser: ${error.message}`;
}

store.onChangeElsewhere(async () => {
  await reload();
  const { id, revision } = current.conversation;
  const editing = byId("transcript").querySelector("form");
  if (!current.ahead && !editing && (savedWith(id)?.revision ?? 0) !== revision) open(id);
  else drawList();
});

addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("beforeunload", (event) => {
  if ([...ahead].some(({ saveError }) => saveError)) event.preventDefault();
});
byId("new-chat").onclick = () => {
  open();
  showDrawer(false);
  byId("prompt").focus();
};

function keyChanged() {
  for (const chat of [current, ...ahead]) if (chat.error?.status === 401) chat.error = null;
  clearProblems();
  draw();
  connect();
}

setUpSettings({ keyChanged });
const loaded = reload().then(() => open(location.hash.slice(1)));
setUpAttachments({ earlier: () => loaded.then(() => current.loadImages()) });
setUpComposer({
  send: (message) => loaded.then(() => current.send(message)),
  stop: () => current.stop(),
});
connect();
