"""Shows answers on a terminal as they stream.

Finished lines are printed once, and scroll as any output does. Only the unfinished line or table is
drawn again, in an area that is never taller than the screen. Every text is escaped, and is given to
rich as a `Text`, which it does not read as markup.
"""

import time
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from ...engine.results import Chunk
from ...system.terminal import escape_controls
from . import markdown

_REDRAW_SECONDS = 0.03
_MAX_LIVE_ROWS = 20
_Block = Text | Table


class _Lines:
    """Turns the pieces of a text into styled lines: dimmed for reasoning, or else as Markdown."""

    def __init__(self, width: int, *, reasoning: bool) -> None:
        self.reasoning, self._width, self._rest = reasoning, width, ""
        self._code: markdown.CodeBlock | None = None
        self._rows: list[str] = []

    def feed(self, piece: str) -> list[_Block]:
        """The blocks that this piece finishes."""
        *lines, self._rest = (self._rest + piece).split("\n")
        return [block for line in lines for block in self._finish(_escaped(line))]

    def end(self) -> list[_Block]:
        """The blocks that are left when the text ends."""
        return [*(self.feed("\n") if self._rest else []), *self._table()]

    def unfinished(self) -> list[_Block]:
        """What is shown for now. Of a long table, that is its head and its last rows."""
        rest, rows = _escaped(self._rest), self._rows[:2] + self._rows[2:][-_MAX_LIVE_ROWS:]
        table = [markdown.table(rows, self._width)] if rows else []
        return [*table, *([self._styled(rest)] if rest else [])]

    def _finish(self, line: str) -> list[_Block]:
        if not (self.reasoning or self._code) and markdown.is_table_row(line):
            self._rows.append(line)
            return []
        blocks, self._rows = [*self._table(), self._styled(line)], []
        if self._code is None:
            self._code = None if self.reasoning else markdown.CodeBlock.opened_by(line)
        elif self._code.closed_by(line):
            self._code = None
        else:
            self._code.add(line)
        return blocks

    def _styled(self, line: str) -> Text:
        if self._code and not self._code.closed_by(line):
            return self._code.highlight(line)
        if self.reasoning or self._code or line.lstrip().startswith("```"):
            return Text(line, "dim")
        return markdown.prose(line)

    def _table(self) -> list[_Block]:
        return [markdown.table(self._rows, self._width)] if self._rows else []


class TerminalDisplay:
    """Shows answers as Markdown, with reasoning and notes dimmed."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def stream(self, chunks: Iterable[Chunk]) -> None:
        console, lines, drawn = self._console, None, 0.0
        live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

        def draw(done: list[_Block], unfinished: list[_Block]) -> None:
            with console:  # One write, so that nothing flickers.
                live.update(self._last_rows(unfinished or [Text()]), refresh=True)
                self._print(done)

        with live:
            draw([], [Text("...", "dim")])
            try:
                for chunk in chunks:
                    done: list[_Block] = []
                    for piece, reasoning in (chunk.reasoning_content, True), (chunk.text, False):
                        if piece and (lines is None or lines.reasoning != reasoning):
                            done += [*lines.end(), Text()] if lines else []
                            lines = _Lines(console.width, reasoning=reasoning)
                        done += lines.feed(piece) if lines else []
                    if lines and (done or time.monotonic() - drawn > _REDRAW_SECONDS):
                        draw(done, lines.unfinished())
                        drawn = time.monotonic()
            finally:
                draw([*(lines.end() if lines else []), Text()], [])

    def note(self, text: str) -> None:
        self._print([Text(escape_controls(text), "dim")])

    def error(self, text: str) -> None:
        self._print([Text(f"error: {escape_controls(text)}", "red")])

    def columns(self, rows: Iterable[tuple[str, str]]) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="cyan", overflow="fold")
        grid.add_column(overflow="fold")
        for row in rows:
            grid.add_row(*(Text(escape_controls(cell)) for cell in row))
        self._print([grid])

    def recall(self, question: str, answer: str) -> None:
        """Show a turn of a saved chat."""
        lines = _Lines(self._console.width, reasoning=False)
        asked = Text(f"> {escape_controls(question)}", "bold")
        self._print([asked, *lines.feed(answer), *lines.end(), Text()])

    def _print(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            # The terminal wraps code itself, so that a copy of it has no added line breaks.
            self._console.print(block, soft_wrap=isinstance(block, Text) and bool(block.no_wrap))

    def _last_rows(self, blocks: list[_Block]) -> SegmentLines:
        console, rows = self._console, []
        for block in blocks:
            wrapped = Text().append(block) if isinstance(block, Text) else block
            rows += console.render_lines(wrapped, pad=False)
        return SegmentLines(rows[-max(1, console.height - 2) :], new_lines=True)


def _escaped(line: str) -> str:
    return escape_controls(line.removesuffix("\r"))
