"""Parses a streamed reply into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text, so it reads from top to bottom
and its result does not depend on where the chunks end.
"""

from .call_variants import calls_in_reasoning
from .markers import Marker, ReplySyntax, marker
from .reasoning_calls import nothing_follows, try_calls
from .scanner import Event, Found, Scanner, Waiting
from .tool_call_parser import ToolCallParser

_LONG_SPACE = 32


class OutputParser:
    """A streaming parser of one reply. With `inline`, the reasoning stays in the content."""

    def __init__(self, syntax: ReplySyntax, *, inline: bool, constrained: bool) -> None:
        """A `constrained` answer follows a user's grammar, and is passed on unchanged."""
        self._constrained = constrained
        self._syntax, self._format, self._inline = syntax, syntax.format, inline
        self._scan = Scanner(has_content=syntax.start == "answer")
        self._tool_calls = ToolCallParser(syntax, self._scan)
        self._unread: list[str] = []
        self._cut = self._calling = False
        self._reasoning = syntax.start == "reasoning"
        self._reasoned, self._line_breaks = syntax.reasoned, syntax.line_breaks
        self._parser = self._parse_reply()

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> list[Event]:
        self._cut = cut
        self._unread.append(text)
        stripped = text.rstrip("\n")
        self._line_breaks = len(text) - len(stripped) + (0 if stripped else self._line_breaks)
        self._reasoned |= self._reasoning and bool(text.strip())
        # Space waits for what follows it. A long run would be searched again for each piece.
        held = self._scan.text
        waits = len(held) > _LONG_SPACE and (held[-_LONG_SPACE:] + text).isspace()
        if waits and not final:
            return []
        self._scan.text += "".join(self._unread)
        self._unread, self._scan.final, self._scan.events = [], final, []
        next(self._parser, None)
        return self._scan.events

    @property
    def unparsed(self) -> int:
        return len(self._scan.text) + sum(map(len, self._unread))

    def closing(self) -> tuple[str, str] | None:
        """The text that would end open reasoning: line breaks, then the closing marker."""
        if not (self._reasoning and self._syntax.reasoning):
            return None
        # A call that has begun must be finished first, or the grammar would refuse the marker.
        begun, closer = self._scan.text.strip(), self._syntax.reasoning[1]
        if self._calling or not closer[:-1].startswith(begun):
            return None
        spacing = self._syntax.spacing
        missing = (spacing.before if self._reasoned else spacing.empty) - self._line_breaks
        return "\n" * missing, closer + "\n" * spacing.after

    def _parse_reply(self) -> Waiting[None]:
        syntax, form, scan = self._syntax, self._format, self._scan
        openers = [marker(syntax.reasoning[0])] if syntax.reasoning else []
        answers, heads = list(map(marker, form.answers)), self._tool_calls.first_call_markers
        if syntax.start == "reasoning":
            yield from self._parse_reasoning()
        elif syntax.start == "reasoned" and not self._constrained:
            yield from scan.skip_space()
        elif syntax.start == "answer" and answers:
            yield from self._text_until([marker(form.answer_end)], "content")
        elif syntax.lone_closer and (found := (yield from scan.at([marker(syntax.lone_closer)]))):
            if self._inline:
                scan.emit("inline", found[1].string[: found[1].end()])
            else:
                yield from scan.skip_space("\n" if self._constrained else None)
        text_goes_to: str | list[str] = [] if syntax.required else "content"
        while True:
            if not scan.has_content and (found := (yield from scan.at(openers))):
                if self._inline:
                    scan.emit("inline", found[1].string[: found[1].end()])
                yield from self._parse_reasoning()
            elif self._constrained and not (answers or syntax.required):
                found = None if scan.has_content else (yield from scan.at(heads))
                yield from self._tool_calls.parse(found) if found else scan.until([], "content")
                return
            elif not (found := (yield from self._text_until([*answers, *heads], text_goes_to))):
                return
            elif found[0] in answers:
                yield from self._text_until([marker(form.answer_end)], "content")
            else:
                yield from self._tool_calls.parse(found)
                return

    def _text_until(self, marks: list[Marker], kind: str | list[str]) -> Waiting[Found]:
        """Like `Scanner.until`, but the format's `ending` is dropped if nothing follows it."""
        scan, ending = self._scan, self._format.ending
        endings = [marker(ending)] if ending else []
        while (found := (yield from scan.until([*marks, *endings], kind))) and found[
            0
        ] not in marks:
            while not (scan.text.strip() or scan.final):
                yield
            if not scan.text.strip():
                scan.text = ""
            elif isinstance(kind, str):
                before = found[1].string[: found[1].start()]
                scan.emit(kind, before[len(before.rstrip()) :] + found[1][0])
        return found

    def _parse_reasoning(self) -> Waiting[None]:
        assert self._syntax.reasoning
        scan, closer, self._reasoning = self._scan, marker(self._syntax.reasoning[1]), True
        heads = self._tool_calls.first_call_markers if calls_in_reasoning(self._format) else []
        kind, spaces = ("inline", "keep") if self._inline else ("reasoning", "drop")
        if not self._inline:
            yield from scan.skip_space()
        while found := (yield from scan.until([closer, *heads], kind, spaces=spaces)):
            if found[0] is closer:
                break
            self._calling = True
            text, calls = yield from try_calls(self._syntax, scan, found)
            self._calling = False
            if (yield from nothing_follows(self._syntax, scan)) and not self._cut:
                scan.events += calls
                scan.text = ending[0] if (ending := closer.whole.search(scan.text)) else ""
            else:
                before = "" if self._inline else found[1].string[: found[1].start()]
                space = before[len(before.rstrip()) :]
                scan.emit(kind, space + text)
        self._reasoning = False
        if self._inline:
            scan.emit(kind, found[1][0] if found else "")
        else:
            yield from scan.skip_space("\n" if self._constrained else None)
