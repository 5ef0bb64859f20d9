"""Styles Markdown line by line, so that a finished line never has to be drawn again.

A CommonMark renderer would alter answers: it takes the stars of `2*3*4` for emphasis, drops the
backslashes of LaTeX and paths, hides `<tags>`, and renumbers lists. Here every character stays,
except the marks of inline code, those of emphasis around whole words, and a table's rules.
"""

import re

from rich import box
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

_FENCE = re.compile(r"\s*(?P<fence>`{3,}(?=[^`]*$)|~{3,})\s*(?P<language>[\w+#-]*).*")
_MARKER = re.compile(r"\s*(?:#{1,6}|[-*+]|\d+[.)]|>+) ")
_TABLE_RULE = re.compile(r"\s*\|(?:\s*:?-+:?\s*\|)+\s*")
_OPENS, _CLOSES = r"\s(\[\"'“‘—", r"\s)\]\"'”’—.,:;!?"
_CJK = "\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"  # These scripts put no space around a word.
_INLINE = re.compile(
    rf"""(?<!`)(?P<ticks>`{{1,2}})(?P<code>[^`]+)(?P=ticks)(?![`a-zA-Z]{{2}}|`)
    | \$\$[^$]+\$\$ | \$(?=\S)[^$]+(?<=\S)\$(?!\d) | \\\(.{{1,500}}?\\\) | \\\[.{{1,500}}?\\\]
    | (?<![^{_OPENS}{_CJK}]) (?P<stars>\*{{2,3}}) (?P<bold>[^\s*/.](?:[^*]|\*(?!\*)){{0,500}}?)
      (?<![\s/\\]) (?P=stars) (?![^{_CLOSES}{_CJK}])
    | (?<![^{_OPENS}]) \* (?P<italic>[^\W\d_]{{2}}[\w\s,.:!?'’-]*) (?<!\s) \* (?![^{_CLOSES}])""",
    re.VERBOSE,
)
_THEME = Syntax.get_theme("ansi_dark")  # The terminal's own 16 colours.
_MAX_LEXED_LINES = 200


class CodeBlock:
    """A fenced block of code. Each line is lexed after those before it, for strings that span."""

    def __init__(self, fence: str, language: str) -> None:
        self._fence, self._lexer = fence, Syntax("", language).lexer
        self._lines: list[str] = []

    @classmethod
    def opened_by(cls, line: str) -> "CodeBlock | None":
        found = _FENCE.fullmatch(line)
        return cls(found["fence"], found["language"]) if found else None

    def closed_by(self, line: str) -> bool:
        return line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])

    def add(self, line: str) -> None:
        self._lines = [*self._lines, line] if len(self._lines) < _MAX_LEXED_LINES else [line]

    def highlight(self, line: str) -> Text:
        text, before = Text(line, no_wrap=True), "".join(f"{one}\n" for one in self._lines)
        tokens = self._lexer.get_tokens_unprocessed(f"{before}{line}\n") if self._lexer else ()
        for index, kind, value in tokens:
            if (end := index + len(value) - len(before)) > 0:
                text.stylize(_THEME.get_style_for_token(kind), max(0, end - len(value)), end)
        return text


def prose(line: str) -> Text:
    """A line that is neither code nor a row of a table."""
    marker = found[0] if (found := _MARKER.match(line)) else ""
    style = "bold" if "#" in marker else ""
    return Text.assemble((marker, "cyan"), _inline(line[len(marker) :]), style=style)


def is_table_row(line: str) -> bool:
    return line.lstrip().startswith("|")


def table(lines: list[str], width: int) -> Table | Text:
    """Lines that start with a bar: a table if they are one that fits, and otherwise as they are."""
    rows = [line.strip().removeprefix("|").removesuffix("|").split("|") for line in lines]
    regular = len({len(row) for row in rows}) == 1 and len(rows[0]) * 8 <= width
    if not (regular and lines[1:] and _TABLE_RULE.fullmatch(lines[1])):
        return Text("\n").join(map(prose, lines))
    head, _, *body = ([_inline(cell.strip()) for cell in row] for row in rows)
    drawn = Table(box=box.SQUARE, border_style="dim")
    for title in head:
        drawn.add_column(title, overflow="fold")
    for row in body:
        drawn.add_row(*row)
    return drawn


def _inline(source: str) -> Text:
    text, end = Text(), 0
    for found in _INLINE.finditer(source):
        text.append(source[end : found.start()])
        end = found.end()
        if found["code"]:
            text.append(found["code"], "cyan")
        elif found["bold"]:
            style = "bold" if found["stars"] == "**" else "bold italic"
            text.append(Text.assemble(_inline(found["bold"]), style=style))
        elif found["italic"]:
            text.append(found["italic"], "italic")
        else:
            text.append(found[0])  # LaTeX.
    return text.append(source[end:])
