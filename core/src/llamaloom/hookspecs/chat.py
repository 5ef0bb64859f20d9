"""The contract of chat plugins: named templates, and the formats of tool calls and reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

Message = dict[str, Any]


class NamedTemplate:
    """A chat template that a user chooses by name, in place of the model's own."""

    source: ClassVar[str]
    """Jinja, as in a checkpoint's chat_template.jinja."""
    stop: ClassVar[Sequence[str]] = ()
    """The texts that end an answer, where the vocabulary has no token for that."""


@dataclass(frozen=True)
class Tagged:
    """A syntax for tool arguments, each between tags: strings as they are, other values as JSON."""

    key: str
    """What comes before a value, with `@key` for its name."""
    end: str
    padding: str = ""
    """What stands on each side of a value, and is no part of it."""


@dataclass(frozen=True)
class Notation:
    """A syntax for tool arguments like JSON, with bare sorted keys and unescaped strings."""

    quote: str


class ChatFormat:
    """A description of how a model family writes its reasoning and its tool calls.

    Core makes two things of this: a parser for streamed replies, and a grammar that holds calls to
    their tools' schemas. In every text but `signs`, whitespace stands for any or none, and the
    spelling of a control token for that token.
    """

    signs: ClassVar[tuple[str, ...]] = ()
    """A template whose source has all of these is of this format. The format with most wins."""

    calls: ClassVar[tuple[str, ...]] = ()
    """How to write a tool call, the usual way first. `@name` comes before `@arguments`. An `@id` is
    a few letters and digits, which are dropped."""
    arguments: ClassVar[Tagged | Notation | None] = None
    """None is a JSON object."""
    before: ClassVar[str] = ""
    """The text before a reply's tool calls. `between` and `after` are alike."""
    between: ClassVar[str] = "\n"
    after: ClassVar[str] = ""
    parallel: ClassVar[bool] = True
    """Whether a message may have several tool calls."""

    reasoning: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    """The opening and closing markers. They count if the template or vocabulary has the first."""
    answers: ClassVar[tuple[str, ...]] = ()
    """If an answer must stand between markers, those that may open it, the usual first."""
    answer_end: ClassVar[str] = ""

    @classmethod
    def adapt(cls, message: Message) -> Message:
        """An OpenAI message as the family's templates want it. It may change the one given."""
        return message
