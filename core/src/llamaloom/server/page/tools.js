// The MCP tools on offer, and the dialog that chooses among them.

import * as api from "./api.js";
import { byId, element, hint, patch } from "./dom.js";
import { prefer, preferences } from "./preferences.js";

const RETRY_MS = 1000;
let catalogue = { tools: [], servers: [] };
let retry;

const chosen = () => {
  const off = new Set(preferences().toolsOff);
  return catalogue.tools.filter(({ name }) => !off.has(name));
};

export const findTool = (name) => catalogue.tools.find((tool) => tool.name === name);

/** The `tools` of a chat request. */
export function offeredTools() {
  const tools = chosen().map(({ name, description, parameters }) => ({
    type: "function",
    function: { name, description, parameters },
  }));
  return tools.length ? tools : undefined;
}

export async function loadTools() {
  // The last list stands if this fails. The next chat request reports what is wrong.
  const fresh = await api.tools().catch(() => null);
  if (!fresh) return;
  catalogue = fresh;
  draw();
  clearTimeout(retry);
  if (fresh.servers.some(({ state }) => state === "waiting")) retry = setTimeout(loadTools, RETRY_MS);
}

function draw() {
  const failed = catalogue.servers.some(({ state }) => state === "failed");
  Object.assign(byId("open-tools"), {
    hidden: !catalogue.servers.length,
    textContent: `Tools (${chosen().length})${failed ? " ⚠" : ""}`,
  });
  patch(byId("tool-list"), catalogue.servers.map(serverView));
}

function serverView({ name, state, error }) {
  return element("fieldset", {}, [
    element("legend", {}, [name]),
    state === "waiting" && hint("Connecting…"),
    state === "failed" && element("p", { className: "error" }, [`Not available: ${error}`]),
    ...catalogue.tools.filter(({ server }) => server === name).map(toolView),
  ]);
}

function toolView({ name, tool, description }) {
  const onchange = ({ target }) => {
    const others = preferences().toolsOff.filter((other) => other !== name);
    prefer({ toolsOff: target.checked ? others : [...others, name] });
    draw();
  };
  const checked = !preferences().toolsOff.includes(name);
  return element("label", { className: "check" }, [
    element("input", { type: "checkbox", checked, onchange }),
    element("span", {}, [tool, element("span", { className: "hint" }, [description])]),
  ]);
}

byId("open-tools").onclick = () => {
  byId("tools").showModal();
  loadTools();
};
