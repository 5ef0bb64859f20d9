// The list of conversations, which is a drawer on a narrow screen.

import { button, byId, element, patch, showText } from "./dom.js";

export function showDrawer(open) {
  document.body.classList.toggle("drawer", open);
  byId("menu").ariaExpanded = String(open);
  if (open) byId("new-chat").focus();
}

export function drawSidebar(conversations, { currentId, unreadable, remove }) {
  const row = ({ id, title }) => {
    const link = element("a", { href: `#${id}`, title, dir: "auto" }, [title]);
    link.onclick = () => showDrawer(false);
    if (id === currentId) link.ariaCurrent = "page";
    const erase = button("×", () => confirm(`Delete “${title}”?`) && remove(id));
    erase.ariaLabel = `Delete ${title}`;
    return element("li", {}, [link, erase]);
  };
  patch(byId("conversations"), [...conversations].sort((a, b) => b.updated - a.updated).map(row));
  const note = `Not shown, but kept: ${unreadable} damaged or saved by a later version.`;
  showText(byId("unreadable"), unreadable ? note : "");
}

byId("menu").onclick = () => showDrawer(!document.body.classList.contains("drawer"));
byId("shade").onclick = () => showDrawer(false);
byId("sidebar").onkeydown = ({ key }) => {
  if (key !== "Escape") return;
  showDrawer(false);
  byId("menu").focus();
};
