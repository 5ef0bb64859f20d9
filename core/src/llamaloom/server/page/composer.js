// The box for a new message.

import { takeAttachments } from "./attachments.js";
import { byId, fitHeight, submitOnEnter } from "./dom.js";

const prompt = byId("prompt");
let submitting = false;

/** `send` gets the fields of a user message. */
export function setUpComposer({ send, stop }) {
  submitOnEnter(prompt);
  prompt.oninput = () => fitHeight(prompt);
  byId("stop").onclick = stop;
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    if (byId("send").hidden || submitting) return;
    submitting = true;
    const { hash } = location;
    const attached = await takeAttachments(() => !byId("send").hidden && location.hash === hash);
    submitting = false;
    if (!attached) return;
    const { images, files } = attached;
    if (!(images.length || files.length || prompt.value.trim())) return;
    send({ content: prompt.value, ...(images.length && { images }), ...(files.length && { files }) });
    prompt.value = "";
    fitHeight(prompt);
  };
}

export function drawComposer(busy) {
  if (document.activeElement === byId(busy ? "send" : "stop")) prompt.focus();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}
