// Waits for the server, and learns its models and tools.

import * as api from "./api.js";
import { byId, element, showText } from "./dom.js";
import { apiKey, forgetKey, prefer, preferences, rememberedKey } from "./preferences.js";
import { askForKey } from "./settings.js";
import { loadTools, offeredTools } from "./tools.js";
import { learnVision } from "./vision.js";

const RETRY_MS = 1000;
const picker = byId("model");
let connecting = Promise.resolve();
let retry;

picker.onchange = () => {
  prefer({ model: picker.value });
  learnVision();
};

export function connect() {
  clearTimeout(retry);
  return (connecting = attempt());
}

async function attempt() {
  const key = apiKey();
  let notice = "";
  try {
    await api.health();
    const [models] = await Promise.all([api.models(), api.learnLimits()]);
    const wanted = picker.value || preferences().model;
    const option = (id) => element("option", { value: id, selected: id === wanted }, [id]);
    picker.replaceChildren(...models.map(option));
    picker.hidden = !models.length;
    if (models.length) learnVision();
    await loadTools();
  } catch (error) {
    notice = error.status === 503 ? "The model is loading…" : error.message;
    if (error.status === 401) {
      // The attempt with the newer key has the say.
      if (key !== apiKey()) return;
      notice = "This server needs an API key. Enter it under Settings.";
      const remember = Boolean(key) && key === rememberedKey();
      forgetKey(key);
      askForKey(key ? "The server refused this key." : "This server needs an API key.", remember);
    } else {
      clearTimeout(retry);
      retry = setTimeout(connect, RETRY_MS);
    }
  }
  showText(byId("server-notice"), notice);
}

/** The fields of a chat request other than the messages, and the system prompt. */
export async function requestOptions() {
  await connecting;
  const { system, sampling } = preferences();
  return { ...sampling, system, model: picker.value || undefined, tools: offeredTools() };
}
