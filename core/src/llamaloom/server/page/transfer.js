// Export and import. A file is {format, conversations}, with each image's `url` in place.

import { isMessage, isText, newConversation, upgraded, VERSION } from "./format.js";
import * as store from "./store.js";

const FORMAT = "llamaloom-conversations";
const MAX_MIB = 256;
const MAX_CONVERSATIONS = 10_000;
const MAX_MESSAGES = 10_000;
const MAX_TITLE = 200;
const IMAGE_URL = /^data:image\/(?:png|jpeg);base64,/;

export async function exportFile(conversations, name) {
  const texts = [];
  for (const original of conversations) {
    const { id, revision, ...conversation } = structuredClone(original);
    await store.loadImages({ id, ...conversation });
    texts.push(texts.length ? ",\n" : "\n", JSON.stringify(conversation));
  }
  const file = new Blob([`{"format":"${FORMAT}","conversations":[`, ...texts, "\n]}\n"], { type: "application/json" });
  if (file.size > MAX_MIB << 20 || conversations.length > MAX_CONVERSATIONS) {
    throw new Error("The file would be too large to import. Search for fewer conversations, and export those.");
  }
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Adds what `existing` lacks, under new ids, so nothing is overwritten. Returns a report. */
export async function importFile(file, existing) {
  const records = await readRecords(file);
  const known = new Set(existing.map(fingerprint));
  const fresh = [];
  const problems = [];
  for (const [index, record] of records.entries()) {
    try {
      const conversation = cleaned(record);
      const key = fingerprint(conversation);
      if (!known.has(key)) fresh.push(conversation);
      known.add(key);
    } catch (error) {
      problems.push(`Conversation ${index + 1} ${error.message}.`);
    }
  }
  await store.addAll(fresh);
  const repeated = records.length - fresh.length - problems.length;
  return [
    `Imported ${fresh.length} of ${records.length}.`,
    repeated && `Here already: ${repeated}.`,
    ...problems.slice(0, 3),
    problems.length > 3 && `Others that could not be read: ${problems.length - 3}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

async function readRecords(file) {
  if (file.size > MAX_MIB << 20) throw new Error(`The file is larger than ${MAX_MIB} MiB.`);
  const bytes = await file.arrayBuffer();
  let parsed;
  try {
    parsed = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (error) {
    throw new Error(`The file is not JSON in UTF-8: ${error.message}`);
  }
  if (parsed?.format !== FORMAT || !Array.isArray(parsed.conversations)) {
    throw new Error("The file was not made by this page's Export.");
  }
  if (parsed.conversations.length > MAX_CONVERSATIONS) {
    throw new Error(`The file has more than ${MAX_CONVERSATIONS} conversations.`);
  }
  return parsed.conversations;
}

function fingerprint({ messages }) {
  const parts = ({ id, parent, role, content, reasoning_content = "" }) => [id, parent, role, content, reasoning_content];
  return JSON.stringify(messages.map(parts));
}

/** Those of the fields that pass the test. */
function pick(source, test, ...names) {
  return Object.fromEntries(names.filter((name) => test(source[name])).map((name) => [name, source[name]]));
}

/** The file is not trusted, so only known fields of the right type are taken. */
function cleaned(record) {
  if (Number.isInteger(record?.version) && record.version > VERSION) throw new Error("is of a later version");
  if (!Array.isArray(record?.messages) || !record.messages.length) throw new Error("has no messages");
  if (record.messages.length > MAX_MESSAGES) throw new Error(`has more than ${MAX_MESSAGES} messages`);
  const bad = record.messages.findIndex((message) => !isMessage(message));
  if (bad >= 0) throw new Error(`is damaged: message ${bad + 1} has an unknown role, or a field that is not text`);
  const source = upgraded(record);
  if (!source) throw new Error("is damaged: its version, its title or the links between its messages are wrong");
  return {
    ...newConversation(),
    ...pick(source, isText, "leaf", "contextStart"),
    title: source.title.trim().slice(0, MAX_TITLE) || "Untitled",
    updated: Number.isFinite(source.updated) ? Math.min(source.updated, Date.now()) : Date.now(),
    messages: source.messages.map(cleanedMessage),
  };
}

function cleanedMessage(source) {
  const { parent, timings, tool_calls, images, files } = source;
  const texts = ["id", "role", "content", "reasoning_content", "model", "finish", "tool_call_id", "outcome"];
  const figures = ["prompt_n", "prompt_per_second", "predicted_n", "predicted_per_second"];
  return {
    ...pick(source, isText, ...texts),
    parent,
    ...(timings && { timings: pick(timings, Number.isFinite, ...figures) }),
    ...(tool_calls?.length && { tool_calls: tool_calls.map(cleanedCall) }),
    ...(images?.length && { images: images.map(cleanedImage) }),
    ...(files?.length && { files: files.map((file) => pick(file, isText, "id", "name", "text")) }),
  };
}

function cleanedCall(call) {
  return { ...pick(call, isText, "id"), type: "function", function: pick(call.function, isText, "name", "arguments") };
}

function cleanedImage(image) {
  const { url } = image;
  if (url !== undefined && !(isText(url) && IMAGE_URL.test(url))) throw new Error("has an image that is not embedded PNG or JPEG");
  return { ...pick(image, isText, "id", "name", "url"), ...pick(image, Number.isFinite, "width", "height") };
}
