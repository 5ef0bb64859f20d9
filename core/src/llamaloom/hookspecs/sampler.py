"""The contract of sampler plugins."""

import abc
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from .tokenizer import Tokenizer

# A step leaves the caches cold, and each numpy routine then takes some ten microseconds to start.
# Up to this many candidates, Python's own loops are quicker.
_FEW = 128


@dataclass(frozen=True, slots=True)
class Candidates:
    """The tokens that may still be chosen. A stage returns new ones, and changes no array."""

    ids: NDArray[np.intp]
    logits: NDArray[np.float32]
    """No logit is NaN or +inf, and at least one is finite."""
    ranked: bool = False
    """Whether the logits descend. If not, the ids ascend."""

    def take(self, index: slice | NDArray[np.intp], *, ranked: bool) -> "Candidates":
        return Candidates(self.ids[index], self.logits[index], ranked)

    def rank(self) -> "Candidates":
        """The same candidates, most likely first. Of equals, the lower id leads."""
        if self.ranked:
            return self
        if len(self.ids) > _FEW:
            return self.take(np.argsort(-self.logits, kind="stable"), ranked=True)
        order = sorted(range(len(self.ids)), key=self.logits.tolist().__getitem__, reverse=True)
        return self.take(np.array(order, np.intp), ranked=True)

    def largest(self) -> float:
        return float(self.logits.item(0 if self.ranked else self.logits.argmax()))

    def running_totals(self) -> Sequence[float] | NDArray[np.float64]:
        """The cumulative probabilities, all times one factor."""
        if len(self.ids) > _FEW:
            return self.probabilities().cumsum()
        largest = self.largest()
        return list(itertools.accumulate([math.exp(x - largest) for x in self.logits.tolist()]))

    def probabilities(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = self.logits.astype(np.float64) - self.logits.max()
        np.exp(weights, out=weights)
        weights /= weights.sum()
        return weights


Stage = Callable[[Candidates], Candidates]


@dataclass(frozen=True)
class StandardStage:
    """A common stage, described so that the engine can run it for a whole batch at once.

    "draw" takes the first ranked token whose cumulative probability exceeds `random.random()`.
    """

    kind: Literal["ban", "greedy", "top_k", "top_p", "min_p", "temperature", "draw"]
    value: float = 0
    tokens: frozenset[int] = frozenset()
    """Those that "ban" forbids."""


class Guide(abc.ABC):
    """A constrained-decoding stage, such as a grammar. It follows the context's `history`."""

    needed: int | None = None
    """If the chain sets it, the next stage looks at only this many of the likeliest."""
    holds_answer = True
    """False if it constrains only a chat's `Frame`, in which the answer is free."""

    @abc.abstractmethod
    def __call__(self, candidates: Candidates) -> Candidates:
        """The tokens that may come next. `candidates` are all, unless a stage dropped some."""

    @abc.abstractmethod
    def forced(self) -> list[int]:
        """The tokens that must come next, which then run as one batch. The last may be an end."""

    def ready(self, seconds: float, candidates: Candidates | None = None) -> bool:
        """Whether `forced`, or else a call with these candidates, would return at once.

        A guide that works elsewhere starts that work here, and waits for up to `seconds`. Until
        it is ready, the engine goes on with other requests and asks again.
        """
        return True


@dataclass(frozen=True)
class Frame:
    """The structure around a chat reply's answer: reasoning, its markers and tool calls."""

    grammar: Callable[[bool], str | None]
    """llguidance's Lark for the whole reply, or None if the reply needs none.

    It is told whether the stage has a grammar for the answer, which the result calls `@answer`.
    """
    needed: bool = False
    """Whether there is a grammar even for a free answer."""
    begun: str = ""
    """The start of the answer, if the prompt ends with that."""
    fallback: Callable[[bool], str | None] | None = None
    """A looser `grammar` that will do if that cannot be compiled."""


@dataclass(frozen=True)
class SamplerContext:
    """The state of one generation that its sampler stages may use."""

    tokenizer: Tokenizer
    history: Sequence[int]
    """The prompt, then the tokens chosen so far. It grows between calls."""
    random: np.random.Generator
    """Seeded for this generation."""
    frame: Frame | None = None
    min_keep: int = 0
    """A stage that cuts by probability leaves at least so many candidates."""


class Sampler(BaseModel, abc.ABC):
    """The base of samplers: the options of one stage of the chain, and that stage's factory.

    Each field is a sampling option of every interface: `top_k` is also `--top-k`. A field's
    description is the flag's help, and `json_schema_extra={"flags": [...]}` adds spellings. Those
    under "file_flags" take the value from a file.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    order: ClassVar[int]
    """The place in the chain. Lower runs first, and the chain ends when one candidate is left."""
    always: ClassVar[bool] = False
    """Whether it runs even if a user's list of `samplers` leaves it out."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other names in that list. One of a single letter is for `--sampling-seq`."""

    @abc.abstractmethod
    def start(self, context: SamplerContext) -> Stage | None:
        """The stage for one generation, or None if these options leave it nothing to do."""

    def likeliest_needed(self) -> int | None:
        """N, if the stage drops all but the N likeliest candidates and looks at no others.

        When such a stage comes first, a GPU need send back only a few of the logits.
        """
        return None

    def most_lowered(self, context: SamplerContext) -> int | None:
        """N, if all that the stage does is to lower the logits of up to N tokens that it knows.

        A GPU can then still send few logits for the stages after it.
        """
        return None

    def standard(self, context: SamplerContext) -> StandardStage | None:
        """The common stage that does exactly what this one does, if there is one.

        If all of a request's stages have one, the engine may sample in their place.
        """
        return None

    def replaces(self) -> range:
        """The orders of other stages that are left out, given these options."""
        return range(0)
