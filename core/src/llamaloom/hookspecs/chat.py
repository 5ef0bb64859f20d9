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
    """What comes before a value, with `@key` for its name, and perhaps `@type`."""
    end: str
    padding: str = ""
    """What stands on each side of a value, and is no part of it."""
    types: tuple[str, ...] = ()
    """The words that `@type` may be. The first says that the value is a string."""
    verbatim: tuple[str, ...] = ()
    """An opening and a closing marker that may enclose a whole string, as XML's CDATA does."""


@dataclass(frozen=True)
class Elements:
    """A syntax for tool arguments as nested elements, whose types only the schema tells."""

    start: str
    """With `@key` for the name, as in `end`."""
    end: str
    item: str = "item"
    """The name of an array's elements."""


@dataclass(frozen=True)
class Keywords:
    """A syntax for tool arguments as in a Python call: `key=literal`, with commas between."""


@dataclass(frozen=True)
class Notation:
    """A syntax for tool arguments like JSON, with bare sorted keys and unescaped strings."""

    quote: str


ArgumentSyntax = Tagged | Elements | Keywords | Notation | None


class ChatFormat:
    """A description of how a model family writes its reasoning and its tool calls.

    Core makes two things of this: a parser for streamed replies, and a grammar that holds calls to
    their tools' schemas. In every text but `signs`, whitespace stands for any or none, and the
    spelling of a control token for that token.
    """

    signs: ClassVar[tuple[str, ...]] = ()
    """A template whose source has all of these is of this format. The format with most wins."""
    tentative: ClassVar[bool] = False
    """Whether marks that are derived from the template win, where it writes other ones."""
    prelude: ClassVar[str] = ""
    """Jinja that runs first, if the template writes no calls."""

    calls: ClassVar[tuple[str, ...]] = ()
    """How to write a tool call, the usual way first. `@name` comes before `@arguments`, once or
    more. An `@id` is some letters and digits, and an `@index` is a number."""
    call_id: ClassVar[str] = "@id"
    """The id that the template gets for an earlier call, with `@name`, `@id` or `@index`."""
    arguments: ClassVar[ArgumentSyntax] = None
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
    ending: ClassVar[str] = ""
    """What may follow the calls or `answer_end`, before the end token."""

    @classmethod
    def adapt(cls, message: Message) -> Message:
        """An OpenAI message as the family's templates want it. It may change the one given."""
        return message
