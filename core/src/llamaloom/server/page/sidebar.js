// The list of conversations, which is a drawer on a narrow screen.

import { button, byId, element, showText } from "./dom.js";
import { search } from "./search.js";

const MAX_ROWS = 300;
const list = byId("conversations");
// By id. A row is kept between draws, since a new one would lose the focus.
let rows = new Map();
let last = { conversations: [], unreadable: 0 };
let actions;

export const query = () => byId("search").value;
const found = () => search(last.conversations, query()).sort((a, b) => b.updated - a.updated);

/** `open`, `rename`, `remove` and `exportOne` get an id. */
export function setUpSidebar(given) {
  actions = given;
  byId("search").oninput = () => drawSidebar(last);
  byId("export").onclick = () => report("Not exported.", actions.exportAll(found()));
  byId("import").onclick = () => byId("import-chooser").click();
  byId("import-chooser").onchange = ({ target }) => {
    const [file] = target.files;
    target.value = "";
    if (file) report("Nothing was imported.", actions.importFile(file));
  };
}

async function report(failure, work) {
  showText(byId("report"), "Working…");
  const reason = ({ name, message }) => (name === "QuotaExceededError" ? "The browser's storage is full." : message);
  showText(byId("report"), await work.catch((error) => `${failure} ${reason(error)}`));
}

export function showDrawer(open) {
  document.body.classList.toggle("drawer", open);
  byId("menu").ariaExpanded = String(open);
  if (open) byId("new-chat").focus();
}

function newRow(id) {
  const link = element("a", { href: `#${id}`, dir: "auto" });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    showDrawer(false);
    actions.open(id);
    // On a touch screen the message box would bring up the keyboard.
    byId(event.detail && matchMedia("(pointer: coarse)").matches ? "scroller" : "prompt").focus();
    return false;
  };
  const rename = () => {
    const title = prompt("Name of the conversation", link.title)?.trim();
    if (title) actions.rename(id, title);
  };
  const buttons = {
    Rename: button("✎", rename, "quiet extra"),
    Export: button("↓", () => report("Not exported.", actions.exportOne(id)), "quiet extra"),
    Delete: button("×", () => confirm(`Delete “${link.title}”?`) && actions.remove(id)),
  };
  return { link, buttons, node: element("li", {}, [link, ...Object.values(buttons)]) };
}

function drawRow({ id, title }) {
  const row = rows.get(id) ?? newRow(id);
  row.link.ariaCurrent = id === last.currentId ? "page" : null;
  if (row.link.title !== title) {
    Object.assign(row.link, { title, textContent: title });
    for (const [verb, node] of Object.entries(row.buttons)) Object.assign(node, { title: verb, ariaLabel: `${verb} ${title}` });
  }
  return row;
}

export function drawSidebar(state) {
  last = state;
  const matches = found();
  const focused = document.activeElement;
  const position = [...list.children].findIndex((node) => node.contains(focused));
  rows = new Map(matches.slice(0, MAX_ROWS).map((conversation) => [conversation.id, drawRow(conversation)]));
  const nodes = [...rows.values()].map(({ node }) => node);
  if (nodes.length !== list.children.length || nodes.some((node, index) => node !== list.children[index])) {
    list.replaceChildren(...nodes);
    const neighbour = (nodes[position] ?? nodes.at(-1))?.firstChild ?? byId("new-chat");
    if (position >= 0) (focused.isConnected ? focused : neighbour).focus();
  }
  const searching = query().trim() !== "";
  const hidden = matches.length - nodes.length;
  const none = searching && !matches.length ? "No conversation has those words." : "";
  showText(byId("unlisted"), hidden ? `Search to find the ${hidden} older ones.` : none);
  Object.assign(byId("export"), { disabled: !matches.length, textContent: searching ? "Export these" : "Export all" });
  const note = `Not shown, but kept: ${state.unreadable} damaged or saved by a later version.`;
  showText(byId("unreadable"), state.unreadable ? note : "");
}

byId("menu").onclick = () => showDrawer(!document.body.classList.contains("drawer"));
byId("shade").onclick = () => showDrawer(false);
byId("sidebar").onkeydown = ({ key }) => {
  if (key !== "Escape") return;
  showDrawer(false);
  byId("menu").focus();
};
