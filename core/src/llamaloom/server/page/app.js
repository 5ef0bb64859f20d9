// Joins the parts, and knows which conversation is open. The address's fragment holds its id.

import { clearProblems, setUpAttachments } from "./attachments.js";
import { Chat } from "./chat.js";
import { drawComposer, setUpComposer, switchDraft } from "./composer.js";
import { connect, requestOptions } from "./connection.js";
import { byId, showText } from "./dom.js";
import * as drafts from "./drafts.js";
import { newConversation } from "./format.js";
import { findMessage } from "./search.js";
import { setUpSettings } from "./settings.js";
import { drawSidebar, query, setUpSidebar, showDrawer } from "./sidebar.js";
import * as store from "./store.js";
import { drawStream, drawTranscript, isEditing, scrollTo } from "./transcript.js";
import { exportFile, importFile } from "./transfer.js";
import { show } from "./tree.js";
import { learnVision, sees } from "./vision.js";

// Chats that are answering or unsaved stay here when another is opened.
const ahead = new Set();
let saved = new Map();
let unreadable = 0;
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
  edited(chat) {
    ahead.add(chat);
    if (!chat.messages.length) remove(chat.conversation.id);
    else if (chat === current) draw();
  },
  async saved(chat) {
    await reload(chat.conversation.id);
    if (!chat.ahead) ahead.delete(chat);
    if (chat.deleted && chat === current) open(undefined, { carry: true });
    else drawList();
  },
};

const aheadWith = (id) => [...ahead].find(({ conversation }) => conversation.id === id);

function chatWith(id) {
  return aheadWith(id) ?? new Chat(structuredClone(saved.get(id)) ?? newConversation(), host);
}

function conversations() {
  const unsaved = [...ahead].filter(({ deleted }) => !deleted).map(({ conversation }) => [conversation.id, conversation]);
  return [...new Map([...saved, ...unsaved]).values()];
}

/** Reads one conversation again, or with no id all of them. */
async function reload(id) {
  try {
    if (id) {
      const conversation = await store.load(id);
      if (conversation) saved.set(id, conversation);
      else saved.delete(id);
    } else {
      const all = await store.loadAll();
      saved = new Map(all.conversations.map((conversation) => [conversation.id, conversation]));
      unreadable = all.unreadable;
    }
    readError = null;
  } catch (error) {
    readError = error;
  }
}

/** With `carry`, what is in the message box stays there. */
function open(id, { carry = !current } = {}) {
  const chat = chatWith(id);
  switchDraft(() => (current = chat), { carry });
  clearProblems();
  draw();
  chat.loadImages().then((images) => images.length && chat === current && drawTranscript(chat));
}

/** Opens a conversation from the list, at the message that a search found. */
function openListed(id) {
  if (id !== current.conversation.id) {
    history.pushState(null, "", `#${id}`);
    open(id);
  }
  const { messages, conversation, busy } = current;
  const shown = findMessage(messages, query());
  const elsewhere = !shown && !busy && findMessage(conversation.messages, query());
  if (elsewhere) {
    show(conversation, elsewhere.id);
    draw();
  }
  if (shown || elsewhere) scrollTo(shown || elsewhere);
}

async function remove(id) {
  const chat = chatWith(id);
  await chat.delete().catch((error) => alert(`It could not be deleted: ${error.message}`));
  ahead.delete(chat);
  for (const other of ahead) if (other.saveError) other.save();
  await reload(id);
  if (id === current.conversation.id) open(undefined, { carry: true });
  else drawList();
  drafts.save(id);
}

function draw() {
  drawTranscript(current);
  drawComposer(current.busy);
  drawList();
}

function drawList() {
  const { id, title, messages } = current.conversation;
  drawSidebar({ conversations: conversations(), currentId: id, unreadable });
  document.title = title ? `${title} · llamaloom` : "llamaloom";
  showText(byId("storage-notice"), storageProblem());
  // Only on a change: going back sets the fragment some time before `hashchange` tells.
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

store.onChangeElsewhere(async (changed) => {
  await loaded;
  await reload(changed);
  // Saving is how a chat learns that it was deleted.
  for (const chat of ahead) if (chat.conversation.revision && !saved.has(chat.conversation.id)) chat.save();
  const { id, revision } = current.conversation;
  if (current.ahead || (saved.get(id)?.revision ?? 0) === revision) drawList();
  else if (!saved.has(id)) open(undefined, { carry: true });
  else if (isEditing()) drawList();
  else open(id);
});

addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("beforeunload", (event) => {
  if (isEditing() || [...ahead].some(({ saveError }) => saveError)) event.preventDefault();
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
  id: () => current && (current.conversation.title ? current.conversation.id : "new"),
});
setUpSidebar({
  open: openListed,
  remove,
  rename: (id, title) => (id === current.conversation.id ? current : chatWith(id)).rename(title),
  exportOne(id) {
    const { conversation } = chatWith(id);
    return exportFile([conversation], conversation.title);
  },
  exportAll: (listed) => exportFile(listed, "llamaloom-conversations"),
  async importFile(file) {
    await loaded;
    const report = await importFile(file, conversations());
    await reload();
    drawList();
    return report;
  },
});
connect();
