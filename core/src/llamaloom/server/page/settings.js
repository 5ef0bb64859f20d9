// The dialogs for the settings and the API key.

import * as api from "./api.js";
import { byId, element, showText } from "./dom.js";
import { apiKey, prefer, preferences, rememberedKey, setApiKey } from "./preferences.js";

const SAMPLING = {
  temperature: { label: "Temperature", min: 0 },
  top_k: { label: "Top-k", min: 0, step: 1 },
  top_p: { label: "Top-p", min: 0, max: 1 },
  min_p: { label: "Min-p", min: 0, max: 1 },
  repeat_penalty: { label: "Repeat penalty", min: 0 },
  presence_penalty: { label: "Presence penalty" },
  frequency_penalty: { label: "Frequency penalty" },
  max_tokens: { label: "Max tokens", min: 1, step: 1, unset: "no limit" },
  seed: { label: "Seed", min: 0, max: 2 ** 32 - 2, step: 1, unset: "random" },
};
const form = byId("settings").querySelector("form");
const keyForm = byId("key").querySelector("form");

function applyTheme() {
  document.documentElement.dataset.theme = preferences().theme;
}

async function openSettings() {
  const { system, theme, sampling } = preferences();
  form.elements.system.value = system;
  form.elements.theme.value = theme;
  for (const name in SAMPLING) form.elements[name].value = sampling[name] ?? "";
  byId("settings").showModal();

  // They are only hints, so the dialog works without them.
  const defaults = await api.defaults(byId("model").value).catch(() => ({}));
  for (const [name, { min = -Infinity, max = Infinity, unset = "" }] of Object.entries(SAMPLING)) {
    const value = defaults[name];
    const input = form.elements[name];
    if (typeof value !== "number") input.placeholder = "default";
    else input.placeholder = value >= min && value <= max ? Number(value.toFixed(4)) : unset;
  }
}

function saveSettings(event) {
  event.preventDefault();
  const { system, theme } = form.elements;
  const filled = Object.keys(SAMPLING).filter((name) => form.elements[name].value !== "");
  const sampling = Object.fromEntries(filled.map((name) => [name, form.elements[name].valueAsNumber]));
  const stored = prefer({ system: system.value, theme: theme.value, sampling });
  const notice = "The settings could not be stored. They hold until you reload.";
  showText(byId("settings-notice"), stored ? "" : notice);
  applyTheme();
  byId("settings").close();
}

export function askForKey(reason, remember = false) {
  byId("key-reason").textContent = reason;
  if (byId("key").open) return;
  keyForm.elements.key.value = apiKey();
  keyForm.elements.remember.checked = remember || Boolean(rememberedKey());
  byId("key").showModal();
}

export function setUpSettings({ keyChanged }) {
  for (const [name, { label, min = "", max = "", step = "any" }] of Object.entries(SAMPLING)) {
    const input = element("input", { type: "number", name, min, max, step });
    byId("sampling").append(element("label", {}, [label, input]));
  }
  for (const close of document.querySelectorAll("[data-close]")) {
    close.onclick = () => close.closest("dialog").close();
  }
  byId("open-settings").onclick = openSettings;
  byId("open-key").onclick = () => askForKey("Needed only if the server was started with a key.");
  form.onsubmit = saveSettings;
  keyForm.onsubmit = (event) => {
    event.preventDefault();
    setApiKey(keyForm.elements.key.value.trim(), keyForm.elements.remember.checked);
    byId("key").close();
    keyChanged();
  };
  addEventListener("storage", applyTheme);
  applyTheme();
}
