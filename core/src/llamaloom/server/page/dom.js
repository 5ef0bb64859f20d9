// Builds elements. Strings only ever become text nodes, so no text is parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  // One by one: a long list would overflow the stack as arguments.
  for (const child of children) if (child) node.append(child);
  return node;
}

export function button(label, onclick, className = "quiet") {
  return element("button", { type: "button", className, onclick }, [label]);
}

export const hint = (text) => element("p", { className: "hint" }, [text]);

export function showText(node, text) {
  node.textContent = text;
  node.hidden = !text;
}

/** Replaces only the children that differ, so that a selection survives streaming. */
export function patch(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

export function copyButton(text) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(text())) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain HTTP to another host has no clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const done = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return done;
  }
}

/** Enter submits, except with Shift, within an input method, or on a touch keyboard. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends the composition before this event, and leaves only the key code to tell.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + textarea.clientTop * 2}px`;
}
