// A markdown-it plugin that keeps arithmetic, paths and globs as they were written.
// Models seldom escape these, and CommonMark would take their marks for emphasis and escapes.

// How far a rule looks to each side.
const REACH = 260;
// Chinese and Japanese have no spaces, so there a star between two letters is emphasis.
const OPERAND_END = /[\p{N}\p{sc=Latin}\p{sc=Greek})\]}%°_]$/u;
const OPERAND_START = /^(?:[\p{N}\p{sc=Latin}\p{sc=Greek}([{√_\\]|[-+.$]\d|-\w\b)/u;
const ESCAPABLE = /^[*_`~$#|[\]<>]/;
const WINDOWS_PATH = /\\[\p{L}\p{N}.]|(?:\b[A-Za-z]:|\.|%)\\/u;

export function literals(parser) {
  parser.inline.ruler.before("escape", "literal", (state, silent) => {
    const { src, pos, posMax } = state;
    const rule = RULES[src[pos]];
    const text = rule?.(src.slice(Math.max(0, pos - REACH), pos), src.slice(pos, Math.min(posMax, pos + REACH)));
    if (!text) return false;
    if (!silent) state.pending += text;
    state.pos += text.length;
    return true;
  });
}

/** Each gets the text before its mark and the text from it on, and returns what is literal, if anything. */
const RULES = {
  "*"(before, rest) {
    const [glob] = /^(?:\*\.\*|\*\*\/\*(?!\*))/.exec(rest) ?? [];
    if (glob) return glob;
    const [stars] = /^\*+/.exec(rest);
    const after = rest.slice(stars.length);
    if (/[/\\]$/.test(before) && (stars === "*" || /^(?:[/\\]|\.?\w)/.test(after))) return stars;
    // As in "**N**ational".
    const closesWord = /(?:^|[\s(])(\*+)\p{L}+$/u.exec(before)?.[1] === stars && !/^\d/.test(after);
    return OPERAND_END.test(before) && OPERAND_START.test(after) && !closesWord && stars;
  },
  _(before, rest) {
    return (/[/\\]$/.test(before) ? /^_+/ : /^__[a-z\d_]+__/).exec(rest)?.[0];
  },
  "\\"(before, rest) {
    const word = before.split(/\s/).at(-1) + rest.split(/\s/, 1)[0];
    if (rest.startsWith("\\\\")) return "\\\\";
    return (!ESCAPABLE.test(rest.slice(1)) || WINDOWS_PATH.test(word)) && "\\";
  },
};
