"""The markers of a chat format, such as `<tool_call>`, and their search in streamed text."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..hookspecs import ChatFormat

_LETTER = r"[\w./:-]"
NAME = _LETTER + "{1,128}"
BLANK = r"[ \t\r\n]"
_ATOM = re.compile(r"@name|@key|@id|@index|@type|\s+|.", re.DOTALL)
_ANY = {"@name": NAME, "@key": r"[^<>]+", "@id": r"[\w-]*", "@index": r"\d+", "@type": r"\w+"}


class Marker:
    """A marker's regexes. Whitespace matches any or none, and `@name` is the group "name"."""

    def __init__(self, pattern: str, names: Collection[str] = ()) -> None:
        self.pattern = pattern
        whole, begun = [], []
        parts = _ATOM.findall(pattern.strip())
        for index, part in enumerate(parts):
            atom = f"{BLANK}*" if part.isspace() else _ANY.get(part) or re.escape(part)
            begun.append(atom)
            if part == "@name":
                atom = "|".join(map(re.escape, names))
            group = f"?P<{part[1:]}>" if part in _ANY and part not in parts[:index] else "?:"
            whole.append(f"({group}{atom})" if part in _ANY else atom)
            if part == "@name" and not re.fullmatch(_LETTER, "".join(parts[index + 1 : index + 2])):
                whole.append(rf"(?!{_LETTER}|\Z)")
                begun.append(whole[-1])
        self.whole = re.compile("".join(whole))
        self.begun = re.compile("".join(rf"(?:{atom}|\Z)" for atom in begun[:-1]) + r"\Z")
        """Matches what more text could complete, and at least the very end."""


marker = functools.lru_cache(maxsize=256)(Marker)


@dataclass(frozen=True)
class Spacing:
    """The number of line breaks around the marker that closes the reasoning.

    A model has only ever seen the marker among them. After a bare one it may start its turn again.
    """

    before: int = 0
    after: int = 0
    empty: int = 0
    """Between the two markers, when there is no reasoning."""


@dataclass(frozen=True)
class ReplySyntax:
    """The syntax of the reply to one prompt: its format, its tools and its reasoning markers."""

    format: type[ChatFormat]
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The schemas of the tools that may be called."""
    strict: frozenset[str] = frozenset()
    """The names of those whose schemas must be enforced in full."""
    required: bool = False
    parallel: bool = True
    reasoning: tuple[str, str] | None = None
    start: Literal["fresh", "reasoning", "reasoned", "answer"] = "fresh"
    """Where the prompt leaves off."""
    may_reason: bool = True
    """If not, a grammar allows only empty reasoning."""
    spacing: Spacing = field(default_factory=Spacing)
    """For a closing marker that is forced."""
    line_breaks: int = 0
    """The number of line breaks that end the prompt."""
    reasoned: bool = False
    """Whether the prompt ends within reasoning that has some text already."""

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def lone_closer(self) -> str:
        """The closing marker, if a reply may start with it to say that it has no reasoning."""
        closer = self.reasoning[1] if self.reasoning and self.start == "fresh" else ""
        return "" if self.format.answers else closer

    def patterns(self) -> Sequence[str]:
        form = self.format
        patterns = [*(self.reasoning or ()), *form.answers, form.answer_end, form.ending]
        if self.tools:
            patterns += [*form.calls, form.before, form.between, form.after]
            for value in vars(form.arguments).values() if form.arguments else ():
                patterns += [value] if isinstance(value, str) else value
        return patterns
