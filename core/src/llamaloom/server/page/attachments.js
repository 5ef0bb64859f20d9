// The images and files of the message that is being written: chosen, pasted or dropped.

import * as api from "./api.js";
import { byId, element, hint, patch } from "./dom.js";
import { fileList, readFile } from "./files.js";
import { gallery } from "./gallery.js";
import { isImage, readImage } from "./images.js";
import { learnVision, sees } from "./vision.js";

const chooser = byId("chooser");
let images = [];
let files = [];
let problems = [];
// One file at a time: a decoded photo takes some hundred megabytes, and the order is kept.
let queue = Promise.resolve();
let waiting = 0;
let earlierImages;

const blind = () => `${byId("model").value} does not see images.`;
const announce = (text) => (byId("announcer").textContent = text);

/** `earlier` gives the images of the open conversation, which share a request with the new ones. */
export function setUpAttachments({ earlier }) {
  earlierImages = earlier;
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    add([...chooser.files]);
    chooser.value = "";
  };
  byId("model").addEventListener("change", clearProblems);
  document.addEventListener("paste", paste);
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, drag);
}

/** Waits for files that are being read. Null if one failed, or the message is no longer `wanted`. */
export async function takeAttachments(wanted) {
  const awaited = waiting > 0;
  while (waiting) await queue;
  if (awaited && (problems.length || !wanted())) return null;
  const refused = images.length > 0 && sees() === false;
  problems = refused ? [`${blind()} Remove them, or choose another model.`] : [];
  const taken = refused ? null : { images: images.splice(0), files: files.splice(0) };
  draw();
  return taken;
}

export const attached = () => ({ images, files });

export function setAttached(draft) {
  ({ images, files } = draft);
  clearProblems();
}

export function clearProblems() {
  problems = [];
  draw();
}

function paste(event) {
  const { files: pasted, types } = event.clipboardData;
  // An office program copies a picture of the text along with it.
  const text = types.includes("text/plain") && types.includes("text/html");
  if (!pasted.length || text || event.target.closest?.("dialog, #transcript form")) return;
  event.preventDefault();
  add([...pasted]);
}

function drag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  // Or the browser would leave the page to show the file.
  event.preventDefault();
  byId("composer").classList.toggle("target", event.type === "dragover");
  if (event.type === "drop") add([...event.dataTransfer.files]);
}

function add(chosen) {
  if (!waiting) problems = [];
  for (const file of chosen) {
    waiting++;
    queue = queue.then(async () => {
      const attach = isImage(file) ? attachImage : attachFile;
      await attach(file).catch(({ message }) => problems.includes(message) || problems.push(message));
      waiting--;
      draw();
    });
  }
  draw();
}

async function attachFile(chosen) {
  const file = await readFile(chosen);
  const size = new Blob([JSON.stringify([...files, file])]).size;
  if (size > api.maxBody) await api.learnLimits();
  if (size > api.maxBody) throw new Error(`“${file.name}” does not fit. ${api.overLimit(size)}`);
  files.push(file);
  announce(`Attached ${file.name}.`);
}

async function attachImage(file) {
  if (sees() === undefined) await learnVision({ load: true });
  if (sees() === false) throw new Error(blind());
  const image = await readImage(file);
  const others = [...(await earlierImages()), ...images];
  const size = others.reduce((sum, { url = "" }) => sum + url.length, image.url.length);
  // The server may have restarted with a higher limit.
  if (size > api.maxBody) await api.learnLimits();
  if (size > api.maxBody) {
    const why = image.url.length > api.maxBody ? "is too large" : "does not fit with the chat's other images";
    throw new Error(`“${image.name}” ${why}. ${api.overLimit(size)}`);
  }
  images.push(image);
  announce(`Attached ${image.name}.`);
}

function remove(attachment) {
  const index = [...images, ...files].indexOf(attachment);
  images = images.filter((other) => other !== attachment);
  files = files.filter((other) => other !== attachment);
  clearProblems();
  const buttons = byId("attached").querySelectorAll(".remove");
  (buttons[index] ?? buttons[index - 1] ?? byId("prompt")).focus();
  announce(`Removed ${attachment.name}.`);
}

function draw() {
  const parts = [gallery(images, remove), fileList(files, remove), waiting && hint("Attaching…")];
  byId("attached").replaceChildren(...parts.filter(Boolean));
  patch(byId("attach-problems"), problems.map((text) => element("p", { className: "error" }, [text])));
}
