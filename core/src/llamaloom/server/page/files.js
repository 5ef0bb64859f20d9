// Text and PDF attachments: {id, name, text}. They are read in the browser, and only the text is kept.

import { element } from "./dom.js";
import { removeButton } from "./gallery.js";
import { newId } from "./format.js";

const MAX_CHARACTERS = 1e6;
const MAX_PDF_BYTES = 100 * 2 ** 20;
const BYTE_ORDER_MARKS = { "255,254": "utf-16le", "254,255": "utf-16be" };
const TOO_LONG = "has more than a million characters. Attach a part of it.";

export async function readFile(file) {
  const name = file.name || "file";
  try {
    const isPdf = (await file.slice(0, 5).text()) === "%PDF-";
    const text = await (isPdf ? pdfText(file) : plainText(file));
    if (text.length > MAX_CHARACTERS) throw new Error(TOO_LONG);
    if (!text.trim()) throw new Error(isPdf ? "has no text. If it is a scan, attach its pages as images." : "is empty.");
    return { id: newId(), name, text };
  } catch (error) {
    throw new Error(`“${name}” ${error instanceof DOMException ? "cannot be read. Is it a folder?" : error.message}`);
  }
}

async function plainText(file) {
  // A character takes four bytes at most, so this much shows a file to be binary or too long.
  const bytes = new Uint8Array(await file.slice(0, 4 * MAX_CHARACTERS + 8).arrayBuffer());
  const decoder = new TextDecoder(BYTE_ORDER_MARKS[bytes.subarray(0, 2)] ?? "utf-8", { fatal: true });
  const notText = new Error("is not an image, a PDF, or text in UTF-8 or UTF-16.");
  let text;
  try {
    text = decoder.decode(bytes, { stream: bytes.length < file.size });
  } catch {
    throw notText;
  }
  if (text.includes("\0")) throw notText;
  return text;
}

async function pdfText(file) {
  if (file.size > MAX_PDF_BYTES) throw new Error(`is larger than ${MAX_PDF_BYTES / 2 ** 20} MiB.`);
  const folder = new URL("vendor/pdfjs/", import.meta.url);
  let task;
  try {
    const pdfjs = await import(`${folder}legacy/build/pdf.min.mjs`);
    pdfjs.GlobalWorkerOptions.workerSrc = `${folder}legacy/build/pdf.worker.min.mjs`;
    task = pdfjs.getDocument({ data: await file.arrayBuffer(), cMapUrl: `${folder}cmaps/`, useWasm: false });
    const pdf = await task.promise;
    let text = "";
    for (let number = 1; number <= pdf.numPages && text.length <= MAX_CHARACTERS; number++) {
      const { items } = await (await pdf.getPage(number)).getTextContent();
      if (number > 1) text += "\n\n";
      text += items.map(({ str, hasEOL }) => (hasEOL ? `${str}\n` : str)).join("");
    }
    return text;
  } catch (error) {
    throw new Error(error.name === "PasswordException" ? "needs a password." : `cannot be read as a PDF: ${error.message}`);
  } finally {
    await task?.destroy();
  }
}

/** The text that the model gets: each file in a code fence that it cannot close, then the message. */
export function withFiles(text, files) {
  if (!files?.length) return text;
  const quoted = files.map((file) => {
    const longest = (file.text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${file.name}\n${fence}\n${file.text.replace(/\r?\n$/, "")}\n${fence}`;
  });
  return (text.trim() ? [...quoted, text] : quoted).join("\n\n");
}

/** Each file opens to show its text. With `remove`, each has a button that calls it. Null if there are none. */
export function fileList(files, remove) {
  if (!files?.length) return null;
  const item = (file) => {
    const size = element("span", { className: "hint" }, [` ${file.text.length.toLocaleString()} characters`]);
    const text = element("pre", { dir: "auto", tabIndex: 0 });
    const ontoggle = () => (text.textContent = file.text);
    const details = element("details", { ontoggle }, [element("summary", {}, [file.name, size]), text]);
    return element("li", {}, [details, remove && removeButton(file, remove)]);
  };
  return element("ul", { className: "files", ariaLabel: "Files" }, files.map(item));
}
