// Markdown as elements. markdown-it parses, and its tokens become nodes, so no tag in the text is HTML.

import { copyButton, element } from "./dom.js";
import { literals } from "./literals.js";
import { mathematics } from "./mathematics.js";
import hljs from "./vendor/highlight/es/highlight.min.js";
import katex from "./vendor/katex/dist/katex.mjs";
import MarkdownIt from "./vendor/markdown-it/dist/browser/markdown-it.esm.min.mjs";

// Browsers crash on very deep trees.
const MAX_DEPTH = 100;
// Longer code and formulas stay plain, so that the page stays responsive.
const MAX_DECORATED = 20_000;
const MAX_CACHED = 2000;
const cache = new Map();

// Link definitions would vanish, and "---" under a sentence would make it a heading.
const parser = new MarkdownIt({ html: false, linkify: true }).disable(["reference", "lheading"]);
parser.use(mathematics).use(literals);
parser.block.ruler.before("table", "too_deep", keepDeepLine);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (url) => url;
// Or "main.py" would be a site in Paraguay.
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });

export function markdown(text) {
  const tokens = parser.parse(text, {});
  keepCrowdedRows(tokens, text.split(/\r\n?|\n/));
  return [...build(tokens).childNodes];
}

function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting === 0) {
      parent.append(leaf(token));
    } else if (token.hidden || open.length > MAX_DEPTH) {
      open.push(parent);
    } else {
      const node = container(token);
      parent.append(token.tag === "table" ? element("div", { className: "table" }, [node]) : node);
      open.push(node);
    }
  }
  return open[0];
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const node = element(token.tag, /^(p|h\d|ul|ol)$/.test(token.tag) ? { dir: "auto" } : {});
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("colspan")) node.colSpan = token.attrGet("colspan");
  if (token.attrGet("style")) node.className = token.attrGet("style").replace("text-align:", "");
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "code_inline":
      return element("code", {}, [token.content]);
    case "code_block":
    case "fence":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/, 1)[0]);
    case "math":
      return cached(["math", token.markup], () => formula(token));
    case "image":
      // Fetching it would tell its host whatever the model put in the address.
      return link(token.attrGet("src"), [token.content || token.attrGet("src")]);
    default:
      return token.content;
  }
}

const link = (href, children) => element("a", { href, target: "_blank", rel: "noopener noreferrer" }, children);

function codeBlock(text, language) {
  const code = cached(["code", language, text], () => {
    if (!hljs.getLanguage(language) || text.length > MAX_DECORATED) return element("code", {}, [text]);
    // highlight.js escapes the text, and adds only spans.
    return element("code", { innerHTML: hljs.highlight(text, { language }).value });
  });
  return element("figure", { className: "code" }, [
    element("figcaption", {}, [element("span", {}, [language]), copyButton(() => text)]),
    element("pre", {}, [code]),
  ]);
}

/** What KaTeX cannot typeset shows as it was written. Without `trust`, it makes no link or image. */
function formula({ content, markup, meta: { displayMode } }) {
  const source = element("span", { className: "tex" }, [markup]);
  if (content.length > MAX_DECORATED) return source;
  const node = element("span", { dir: "ltr" });
  try {
    // A model's "%" means per cent, where TeX would drop the rest of the line.
    katex.render(content.replace(/(?<!\\)%/g, "\\%"), node, { displayMode, strict: "ignore", maxSize: 20 });
    return node;
  } catch {
    return source;
  }
}

/** An answer is drawn again for every few tokens that arrive. */
function cached(parts, make) {
  const key = JSON.stringify(parts);
  if (cache.size >= MAX_CACHED) cache.clear();
  if (!cache.has(key)) cache.set(key, make());
  return cache.get(key).cloneNode(true);
}

/** markdown-it drops the blocks that nest too deep. Well before that, a line stays as it is. */
function keepDeepLine(state, line) {
  if (state.level < MAX_DEPTH / 2) return false;
  state.push("text", "", 0).content = state.getLines(line, line + 1, 0, true);
  state.line = line + 1;
  return true;
}

/** Markdown drops the cells that a row has too many of, as with "|x|". Such a row shows as its line. */
function keepCrowdedRows(tokens, lines) {
  for (const [at, { type, map }] of tokens.entries()) {
    if (type !== "tr_open") continue;
    let columns = 0;
    while (tokens[at + 1 + 3 * columns].type !== "tr_close") columns++;
    const line = lines[map[0]].replace(/^[\s>]+/, "").trimEnd();
    if (tokens[at + 1].tag === "th" || line.replace(/^\||\|$/g, "").split(/(?<!\\)\|/).length <= columns) continue;
    tokens[at + 1].attrSet("colspan", columns);
    tokens[at + 2].children = parser.parseInline(line, {})[0].children;
    tokens.splice(at + 4, 3 * (columns - 1));
  }
}
