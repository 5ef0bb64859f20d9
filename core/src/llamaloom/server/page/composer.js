// The box for a new message.

import { byId, fitHeight, submitOnEnter } from "./dom.js";

const prompt = byId("prompt");

/** `send` gets the fields of a user message. */
export function setUpComposer({ send, stop }) {
  submitOnEnter(prompt);
  prompt.oninput = () => fitHeight(prompt);
  byId("stop").onclick = stop;
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (byId("send").hidden || !prompt.value.trim()) return;
    send({ content: prompt.value });
    prompt.value = "";
    fitHeight(prompt);
  };
}

export function drawComposer(busy) {
  if (document.activeElement === byId(busy ? "send" : "stop")) prompt.focus();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}
