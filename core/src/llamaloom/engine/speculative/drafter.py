"""The engine's side of the drafter contract: requests, acceptance rates and checked drafts."""

import itertools
import operator
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ...errors import LlamaloomError, LlamaloomWarning
from ...hookspecs import Draft, DraftBudget, Drafter, DraftKind
from ...runtime.hidden_states import HiddenStates
from ..requests.base import Floats, Request
from ..running_sequence import RunningSequence

_FORGETTING = 0.97
_REQUEST_TRUST, _SHARED_TRUST = 4, 8  # How many outcomes an earlier belief counts for.


class AcceptanceRate:
    """The chance that a draft token is accepted if those before it are. `shared` is the prior."""

    def __init__(self, shared: "AcceptanceRate | None" = None) -> None:
        self._shared = shared
        self._counts: dict[DraftKind, tuple[float, float]] = {}

    def of(self, kind: DraftKind) -> float:
        accepted, tried = self._counts.get(kind, (0, 0))
        if self._shared:
            return (accepted + _REQUEST_TRUST * self._shared.of(kind)) / (tried + _REQUEST_TRUST)
        return (accepted + _SHARED_TRUST * kind.prior) / (tried + _SHARED_TRUST)

    def note(self, kind: DraftKind, hit: bool) -> None:
        accepted, tried = self._counts.get(kind, (0, 0))
        kept = _FORGETTING if self._shared else _FORGETTING**0.1
        self._counts[kind] = accepted * kept + hit, tried * kept + 1
        if self._shared:
            self._shared.note(kind, hit)


@dataclass(eq=False)
class SpeculatedRequest:
    """A running request with its drafts. Drafters see it as a `DraftRequest`."""

    running: RunningSequence
    acceptance: AcceptanceRate
    hidden_states: HiddenStates
    max_draft_tokens: int = 0
    drafts: list[Draft] = field(default_factory=list)
    """The latest drafts, verified or not. They follow the first `drafted_at` tokens."""
    drafted_at: int = 0
    request: Request = field(init=False)

    def __post_init__(self) -> None:
        self.request = self.running.request

    @property
    def hidden_state(self) -> Floats | None:
        running = self.running
        if running.left != 1:  # A grammar has forced tokens that have yet to run.
            return None
        return self.hidden_states.at(running.sequence, running.length - 1)

    @property
    def tokens(self) -> Sequence[int]:
        return self.request.tokens

    @property
    def cache_salt(self) -> Hashable:
        return self.request.cache_salt

    def acceptance_rate(self, kind: DraftKind) -> float:
        return self.acceptance.of(kind)


class DraftFailure(Exception):
    """A drafter failed for one request, which ends with this error's cause."""

    def __init__(self, request: Request) -> None:
        self.request = request


class CheckedDrafter:
    """A drafter whose drafts are checked and timed, and whose faults end only one request."""

    def __init__(
        self, drafter: Drafter, vocab_size: int, blame: Callable[[BaseException], BaseException]
    ) -> None:
        """`blame` makes the error to report of one that is no `LlamaloomError`."""
        self._drafter, self._vocab_size, self._blame = drafter, vocab_size, blame
        self.costly, self.seconds = drafter.costly, 0.0

    def propose(self, entries: Sequence[SpeculatedRequest], budget: DraftBudget) -> list[Draft]:
        started, drafts = time.perf_counter(), list[Draft]()
        try:
            for entry, draft in zip(entries, self._drafter.propose(entries, budget), strict=True):
                drafts.append(self._checked(draft, entry.max_draft_tokens))
        except BaseException as error:
            cause = error if isinstance(error, LlamaloomError) else self._blame(error)
            raise DraftFailure(entries[min(len(drafts), len(entries) - 1)].request) from cause
        stated = self._drafter.seconds
        self.seconds = time.perf_counter() - started if stated is None else stated
        return drafts

    def release(self, entry: SpeculatedRequest) -> None:
        self._clean_up(lambda: self._drafter.release(entry))

    def close(self) -> None:
        self._clean_up(self._drafter.close)

    def _clean_up(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # No request is left to fail, and the others must go on.
            warnings.warn(str(self._blame(error)), LlamaloomWarning, stacklevel=2)

    def _checked(self, draft: Draft, max_tokens: int) -> Draft:
        """A draft ends before a token beyond the vocabulary, such as an image's."""
        checked = []
        for token, kind in itertools.islice(draft, max_tokens):
            if (token := operator.index(token)) >= self._vocab_size:
                break
            if token < 0 or not (isinstance(kind, DraftKind) and 0 <= kind.prior <= 1):
                raise ValueError(f"it drafted {(token, kind)!r:.80}, not a token and a DraftKind")
            hash(kind)  # It will be a key of the acceptance rates.
            checked.append((token, kind))
        return checked
