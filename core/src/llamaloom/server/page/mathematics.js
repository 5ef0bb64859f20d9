// A markdown-it plugin that finds TeX. A `math` token has the TeX as `content`, and the source as `markup`.

// Bounds on the search for a closing delimiter.
const MAX_LENGTH = 4000;
const MAX_LINES = 100;
const DISPLAY = /^(?:\$\$(?<dollars>[^`]+?)\$\$|\\\[(?<brackets>[^`]+?)\\\]|\\begin\{(?<name>\w+\*?)\}[^`]+?\\end\{\k<name>\})/;
const INLINE = /^(?:\\\((?<parentheses>[^`]+?)\\\)|\$(?<dollars>(?:\\.|[^\\$`\n])+)\$(?![\w{(]))/;

export function mathematics(parser) {
  parser.inline.ruler.before("escape", "math", inline);
  // Or a line of a formula that starts with "+" would start a list.
  parser.block.ruler.before("table", "math", block, { alt: ["paragraph", "blockquote", "list"] });
}

function push(state, match, displayMode) {
  const { dollars, brackets, parentheses } = match.groups;
  const content = dollars ?? brackets ?? parentheses ?? match[0];
  Object.assign(state.push("math", "", 0), { content, markup: match[0], meta: { displayMode } });
}

/** Pandoc's rule tells "$x$" from "$5 or 6$": no space just inside. A TeX command overrules it. */
function isProse(tex, previous) {
  return /\w/.test(previous) || (/^\s|[\s/(]$|^\d[\d.,]*\s+\p{L}{2}/u.test(tex) && !/(?<![\w:])\\[a-z]{2}/.test(tex));
}

function inline(state, silent) {
  const { src, pos, posMax } = state;
  if (src[pos] !== "$" && src[pos] !== "\\") return false;
  const rest = src.slice(pos, Math.min(posMax, pos + MAX_LENGTH));
  const display = DISPLAY.exec(rest);
  const match = display ?? INLINE.exec(rest);
  if (!match || (!display && match.groups.dollars && isProse(match.groups.dollars, src[pos - 1] ?? ""))) return false;
  if (!silent) push(state, match, Boolean(display));
  state.pos += match[0].length;
  return true;
}

function block(state, start, end, silent) {
  const line = (at) => state.src.slice(state.bMarks[at] + state.tShift[at], state.eMarks[at]);
  if (!/^(?:\$\$|\\\[|\\begin\{)/.test(line(start))) return false;
  const lines = [];
  for (let at = start; at < Math.min(end, start + MAX_LINES); at++) lines.push(line(at));
  const match = DISPLAY.exec(lines.join("\n"));
  const count = match?.[0].split("\n").length;
  // With text after it, it belongs to a paragraph.
  if (!match || lines.slice(0, count).join("\n").trimEnd() !== match[0]) return false;
  if (silent) return true;
  push(state, match, true);
  state.line = start + count;
  return true;
}
