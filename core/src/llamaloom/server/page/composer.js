// The box for a new message. What is in it belongs to the open conversation.

import { attached, setAttached, takeAttachments } from "./attachments.js";
import { byId, fitHeight, submitOnEnter } from "./dom.js";
import * as drafts from "./drafts.js";

// Storing a draft costs milliseconds if it has images, so not at every key.
const KEEP_AFTER_MS = 500;
const prompt = byId("prompt");
let submitting = false;
let draftId;
let keeping;

/** `send` gets the fields of a user message. `id` names the open draft, once there is one. */
export function setUpComposer({ send, stop, id }) {
  draftId = id;
  submitOnEnter(prompt);
  prompt.oninput = () => {
    fitHeight(prompt);
    clearTimeout(keeping);
    keeping = setTimeout(keepDraft, KEEP_AFTER_MS);
  };
  // Send and Stop take each other's place between the clicks of a double click.
  byId("stop").onclick = ({ detail }) => detail < 2 && stop();
  byId("send").onclick = ({ detail }) => detail < 2;
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    if (byId("send").hidden || submitting) return;
    submitting = true;
    const { hash } = location;
    const taken = await takeAttachments(() => !byId("send").hidden && location.hash === hash);
    submitting = false;
    if (!taken) return;
    const { images, files } = taken;
    const content = prompt.value;
    if (!(images.length || files.length || content.trim())) return;
    setText("");
    keepDraft();
    send({ content, ...(images.length && { images }), ...(files.length && { files }) });
  };
  document.addEventListener("visibilitychange", keepDraft);
  addEventListener("beforeunload", (event) => {
    keepDraft();
    if (drafts.anyUnstored()) event.preventDefault();
  });
}

function setText(text) {
  prompt.value = text;
  fitHeight(prompt);
}

function keepDraft() {
  if (draftId() !== undefined) drafts.save(draftId(), { text: prompt.value, ...attached() });
}

/** Puts the draft aside, calls `change`, and shows the draft of the conversation that it opened. */
export function switchDraft(change, { carry }) {
  const before = draftId();
  if (!carry) keepDraft();
  change();
  if (draftId() === before) return;
  const both = [drafts.load(draftId())];
  if (carry) both.push({ text: prompt.value, ...attached() });
  if (carry && before !== undefined) drafts.save(before);
  setText(both.map(({ text }) => text).filter(Boolean).join("\n\n"));
  setAttached({ images: both.flatMap(({ images }) => images), files: both.flatMap(({ files }) => files) });
}

export function drawComposer(busy) {
  if (document.activeElement === byId(busy ? "send" : "stop")) prompt.focus();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}
