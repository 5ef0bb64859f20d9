// Markdown within a block: code, emphasis and links, in one pass.

import { element } from "./dom.js";

// Bounds both the search for an opener and the depth of the result.
const MAX_OPEN = 32;
const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?:|mailto:)[^\s<>]+>|\bhttps?:\/\/[^\s<>[\]`*"]+/g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"\n]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

export function inline(text) {
  const nodes = [];
  // Marks that await their partner. Each stays in `nodes` as text until it gets one.
  const open = [];
  const closingTicks = tickFinder(text);
  const tokens = new RegExp(TOKEN);
  let at = 0;

  for (let match; (match = tokens.exec(text)); tokens.lastIndex = at) {
    const [token] = match;
    nodes.push(text.slice(at, match.index));
    at = match.index + token.length;

    if (token[0] === "\\") {
      nodes.push(token[1]);
    } else if (token[0] === "`") {
      const end = closingTicks(token.length, at);
      nodes.push(end < 0 ? token : codeSpan(text.slice(at, end)));
      if (end >= 0) at = end + token.length;
    } else if (token[0] === "<") {
      nodes.push(link(token.slice(1, -1), [token.slice(1, -1)]));
    } else if (token[0] === "h") {
      const url = withoutPunctuation(token);
      at = match.index + url.length;
      nodes.push(link(url, [url]));
    } else if (token.endsWith("[")) {
      if (open.length < MAX_OPEN) open.push({ mark: "[", index: nodes.length });
      nodes.push(token);
    } else if (token === "]") {
      at = closeBracket(nodes, open, text, at);
    } else {
      emphasise(nodes, open, token, text[match.index - 1] ?? " ", text[at] ?? " ");
    }
  }
  nodes.push(text.slice(at));
  return joinText(nodes);
}

function closeBracket(nodes, open, text, at) {
  const depth = open.findLastIndex(({ mark }) => mark === "[");
  TARGET.lastIndex = at;
  const target = depth >= 0 && TARGET.exec(text);
  if (!target) {
    if (depth >= 0) open.splice(depth, 1);
    nodes.push("]");
    return at;
  }
  const [{ index }] = open.splice(depth);
  const [opener, ...label] = nodes.splice(index);
  // An image becomes a link: fetching it would tell its host what the model put in the address.
  if (opener === "![") label.unshift("Image: ");
  nodes.push(link(target[1], label));
  return at + target[0].length;
}

function emphasise(nodes, open, run, before, after) {
  const mark = run[0];
  let left = run.length;
  if (mark === "~" ? left !== 2 : left > 3) {
    nodes.push(run);
    return;
  }
  const leads = !WORD.test(before) && WORD.test(after);
  const closes = /\S/.test(before) && !(mark === "_" && WORD.test(after));
  const opens = /\S/.test(after) && !(mark === "_" && WORD.test(before));

  while (closes && left) {
    // Where a run could do either, as in *a**b**c*, it closes only a run like itself.
    const fits = (other) =>
      other.mark === mark &&
      (!opens || !WORD.test(after) || other.left === left || other.left === 3) &&
      !(leads && left === 1);
    const depth = open.findLastIndex(fits);
    if (depth < 0) break;
    const opener = open[depth];
    const used = Math.min(2, left, opener.left);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, joinText(nodes.splice(opener.index + 1))));
    left -= used;
    opener.left -= used;
    nodes[opener.index] = mark.repeat(opener.left);
    open.length = opener.left ? depth + 1 : depth;
  }
  if (left && opens && open.length < MAX_OPEN) open.push({ mark, left, index: nodes.length });
  nodes.push(mark.repeat(left));
}

/** Finds the next run of backticks of a length. Positions must be asked for in rising order. */
function tickFinder(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return (length, from) => {
    const starts = runs.get(length) ?? [];
    while (starts.at(-1) < from) starts.pop();
    return starts.at(-1) ?? -1;
  };
}

function codeSpan(code) {
  const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
  return element("code", {}, [padded ? code.slice(1, -1) : code]);
}

function link(href, label) {
  if (!/^(?:https?:\/\/|mailto:)/i.test(href)) return element("span", {}, joinText(label));
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  // A link within the label would hide where the outer one leads.
  const inner = (node) => (node.tagName === "A" ? node.textContent : node);
  return element("a", properties, joinText(label.map(inner)));
}

function withoutPunctuation(url) {
  let unopened = url.split(")").length - url.split("(").length;
  let end = url.length;
  while (".,;:!?'_~".includes(url[end - 1]) || (url[end - 1] === ")" && unopened-- > 0)) end--;
  return url.slice(0, end);
}

function joinText(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined.push(joined.pop() + node);
    else joined.push(node);
  }
  return joined;
}
