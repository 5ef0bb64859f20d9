"""The contract of drafter plugins, which propose tokens for speculative decoding."""

import abc
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Tokenizer


class DraftKind(NamedTuple):
    """A class of draft tokens with one acceptance rate, such as those after a 3-token match."""

    name: Hashable
    prior: float
    """The rate to assume until the engine has measured it."""


Draft = list[tuple[int, DraftKind]]
"""Draft tokens in order, each with its kind."""


class DraftRequest(Protocol):
    """A running request. It is the same hashable object until `Drafter.release`."""

    max_draft_tokens: int
    """How many tokens may be drafted in this step."""

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt and the output so far. An image's tokens are ids beyond the vocabulary."""

    @property
    def cache_salt(self) -> Hashable:
        """Its user. What a drafter learns from one user must not speed up another's requests."""

    @property
    def hidden_state(self) -> NDArray[np.float32] | None:
        """The model's state from which the last token was chosen. See `reads_hidden_states`.

        It is the input of the output projection, or with a draft head what that reads. It is None
        if the model has yet to run the token before, or found that in a cache.
        """

    def acceptance_rate(self, kind: DraftKind) -> float:
        """The measured chance that such a token is accepted, if those before it are."""


@dataclass(frozen=True)
class DraftBudget:
    """What a draft token is worth in this step."""

    min_chance: float
    """A token that is less likely to be accepted is not worth verifying."""
    token_seconds: float
    """The time that an accepted token saves."""
    step_seconds: Callable[[int], float]
    """The time of the model's step, if it verifies so many draft tokens."""


@dataclass(frozen=True)
class DrafterContext:
    """What a drafter is built from, once for each loaded model."""

    tokenizer: Tokenizer
    vocab_size: int
    argument: str | None
    """The text after the `=` in `--drafter NAME=ARGUMENT`."""


class Drafter(abc.ABC):
    """A source of draft tokens. It runs on the engine's thread, and cannot change the output."""

    costly: ClassVar[bool] = False
    """Whether drafting takes time that matters. It is then timed, and paused if it does not pay."""
    reads_hidden_states: ClassVar[bool] = False
    """Whether it needs `DraftRequest.hidden_state`, which each step then has to give."""
    argument: ClassVar[str | None] = None
    """What the argument is, such as "FILE", if it needs one."""
    seconds: float | None = None
    """Set it to what the latest drafts cost, if the clock would count work that is done once."""

    def __init__(self, context: DrafterContext) -> None:
        self.context = context

    @abc.abstractmethod
    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> Iterable[Draft]:
        """Give a draft for each request in order, which may be empty.

        An exception fails the request whose draft was next.
        """

    def release(self, request: DraftRequest) -> None:  # noqa: B027
        """Forget a request that has ended or was preempted."""

    def close(self) -> None:  # noqa: B027
        """Free what it holds. The model calls this when it is closed."""
