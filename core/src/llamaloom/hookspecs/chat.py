"""What a chat format plugin provides."""

from dataclasses import dataclass
from typing import Any, ClassVar

Message = dict[str, Any]


@dataclass(frozen=True)
class Tagged:
    """Each argument between tags: a string as it is, and any other value as JSON."""

    key: str
    """What comes before a value, with `@key` for its name."""
    end: str
    padding: str = ""
    """What stands on each side of a value, and is no part of it."""


@dataclass(frozen=True)
class Notation:
    """Like JSON, but keys are bare and sorted, and strings stand unescaped between two marks."""

    quote: str


class ChatFormat:
    """How a family of models writes its reasoning and its tool calls.

    Core makes two things of this: a parser for streamed replies, and a grammar that holds calls to
    their tools' schemas. In every text but `signs`, whitespace stands for any or none, and the
    spelling of a control token for that token.
    """

    signs: ClassVar[tuple[str, ...]] = ()
    """A template whose source has all of these is of this format. The format with most wins."""

    calls: ClassVar[tuple[str, ...]] = ()
    """The ways to write one call, the usual first. `@name` comes before `@arguments`. An `@id` is
    a few letters and digits, which are dropped."""
    arguments: ClassVar[Tagged | Notation | None] = None
    """None is a JSON object."""
    before: ClassVar[str] = ""
    """Like the next two, it is for a reply's calls as a whole."""
    between: ClassVar[str] = "\n"
    after: ClassVar[str] = ""
    parallel: ClassVar[bool] = True
    """Whether a message may have several calls."""

    reasoning: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    """Its opening and closing marks. They count if the template or the vocabulary has the first."""
    answers: ClassVar[tuple[str, ...]] = ()
    """If an answer must stand between marks, those that may open it, the usual first."""
    answer_end: ClassVar[str] = ""

    @classmethod
    def adapt(cls, message: Message) -> Message:
        """An OpenAI message as the family's templates want it. It may change the one given."""
        return message
