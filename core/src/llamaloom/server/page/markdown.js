// Markdown's blocks. Each level of nesting reads its lines once, and the depth is bounded, so the
// time is linear. Every prefix of a text renders, since answers are shown as they arrive.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-+*]|(\d{1,9})[.)])(?:[ \t]|$)/;

export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (lines[at].trim()) {
      const [node, next] = (reader(lines, at, depth) ?? paragraph)(lines, at, depth);
      nodes.push(node);
      at = next;
    } else {
      at++;
    }
  }
  return nodes;
}

/** What reads the block that starts here. It returns a node and the next line's number. */
function reader(lines, at, depth) {
  const line = lines[at];
  if (isFence(line)) return code;
  if (HEADING.test(line)) return heading;
  if (isRule(line)) return () => [element("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && isTableRule(lines[at + 1] ?? "")) return table;
  return null;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const untab = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/\s/g, ""));
const isTableRule = (line) => line.includes("|") && cells(line).every((cell) => /^:?-+:?$/.test(cell));

function isFence(line) {
  const fence = FENCE.exec(line);
  return fence && !(fence[2][0] === "`" && line.includes("`", fence[0].length));
}

function paragraph(lines, start, depth) {
  let at = start + 1;
  while (lines[at]?.trim() && !reader(lines, at, depth)) at++;
  const text = lines.slice(start, at).map((line) => line.trim());
  return [element("p", { dir: "auto" }, inline(text.join("\n"))), at];
}

function heading(lines, at) {
  const [marks, { length }] = HEADING.exec(lines[at]);
  const text = lines[at].slice(marks.length).trim().replace(/ #+$/, "");
  return [element(`h${length}`, { dir: "auto" }, inline(text)), at + 1];
}

function code(lines, start) {
  const [opening, indent, fence] = FENCE.exec(lines[start]);
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  let at = start + 1;
  while (at < lines.length && !closes(lines[at].trim())) at++;
  const text = lines.slice(start + 1, at).map((line) => dedent(line, indent.length)).join("\n");
  const [language] = lines[start].slice(opening.length).trim().split(/\s/, 1);
  const node = element("figure", { className: "code" }, [
    element("figcaption", {}, [element("span", {}, [language]), copyButton(() => text)]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
  return [node, at + 1];
}

function quote(lines, at, depth) {
  const inner = [];
  while (QUOTE.test(lines[at] ?? "")) inner.push(lines[at++].replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), at];
}

function list(lines, at, depth) {
  const number = ITEM.exec(lines[at])[2];
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  while (at < lines.length && !isRule(lines[at])) {
    const item = ITEM.exec(lines[at]);
    if (!item || !item[2] !== !number) break;
    const inner = [lines[at++].slice(item[0].length)];
    for (; at < lines.length; at++) {
      const line = untab(lines[at]);
      // Models often indent by two under "1. ", where CommonMark asks for three.
      if (line.trim() && indentOf(line) < item[1].length + 2) break;
      inner.push(dedent(line, item[0].length));
    }
    node.append(element("li", {}, blocks(inner, depth + 1)));
  }
  return [node, at];
}

function cells(line) {
  const bare = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return bare.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, start) {
  const side = (rule) => (!rule.endsWith(":") ? "" : rule.startsWith(":") ? "center" : "right");
  const sides = cells(lines[start + 1]).map(side);
  const row = (line, tag) => {
    const cell = (text, column) => element(tag, { className: sides[column] ?? "" }, inline(text));
    return element("tr", {}, cells(line).map(cell));
  };
  const body = element("tbody");
  let at = start + 2;
  while (lines[at]?.includes("|")) body.append(row(lines[at++], "td"));
  const head = element("thead", {}, [row(lines[start], "th")]);
  return [element("div", { className: "table" }, [element("table", {}, [head, body])]), at];
}
