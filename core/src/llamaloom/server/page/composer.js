// The box for a new message.

import { takeImages } from "./attachments.js";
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
    const images = await takeImages(() => !byId("send").hidden && location.hash === hash);
    submitting = false;
    if (!images || !(images.length || prompt.value.trim())) return;
    send({ content: prompt.value, ...(images.length && { images }) });
    prompt.value = "";
    fitHeight(prompt);
  };
}

export function drawComposer(busy) {
  if (document.activeElement === byId(busy ? "send" : "stop")) prompt.focus();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}
