"""The one running text that `Llama.eval` adds to and `Llama.sample` continues."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..api.callbacks import TokenArrays
from ..api.input_processor import InputProcessor
from ..engine.decoding.sampler_chain import SamplerChain
from ..engine.multimodal.image_spans import ImageSpan, has_image_tokens
from ..engine.requests.base import Floats
from ..engine.requests.pooling_request import PoolingRequest
from ..errors import InputError
from ..hookspecs import SamplerContext
from ..memory import common_length


class Context:
    """The tokens of the running text. Their KV cache is in the prefix cache, or is recomputed."""

    def __init__(self, inputs: InputProcessor, *, logits_all: bool) -> None:
        self.tokens: list[int] = []
        self._with_images: tuple[list[int], Sequence[ImageSpan]] = [], ()
        self._lock = threading.RLock()
        self._inputs, self._model, self._logits_all = inputs, inputs.model, logits_all
        self._rows: dict[int, Floats] = {}  # The logits after a position.
        self.as_array = TokenArrays()
        self._last: PoolingRequest | None = None  # It has computed `tokens`, and has a copy.
        self._followed: list[int] | None = None
        self._chain: tuple[dict[str, Any], SamplerChain] | None = None

    def locked(self) -> AbstractContextManager[object]:
        self._model.loop.refuse_callbacks()
        return self._lock

    def become(self, tokens: Sequence[int]) -> None:
        with self.locked():
            kept = common_length(self.tokens, tokens) if self._rows else 0
            self._rows = {position: row for position, row in self._rows.items() if position < kept}
            self.tokens[:], self._with_images = tokens, ([], ())
            self._last = self._followed = None

    def continue_from(self, tokens: Sequence[int], image_spans: Sequence[ImageSpan] = ()) -> None:
        """Become a completion's or a state's tokens. Those with images are kept only for saving."""
        with self.locked():
            seen = has_image_tokens(tokens)
            self.become([] if seen else tokens)
            if seen:
                self._with_images = list(tokens), image_spans

    def to_save(self) -> tuple[list[int], Sequence[ImageSpan]]:
        with self.locked():
            return (list(self.tokens), ()) if self.tokens else self._with_images

    def follow(self, growing: list[int]) -> None:
        """Become a list that is only appended to. Doing so again costs only its new tokens."""
        with self.locked():
            if self._followed is growing:
                self.tokens += growing[len(self.tokens) :]
                self._last = None
            else:
                self.become(growing)
                self._followed = growing

    def extend(self, tokens: Sequence[int], first: int | None = None) -> None:
        """Add tokens. `first` is the first position that gets logits, in place of the usual."""
        with self.locked():
            if not tokens:
                return
            # A longer run goes through the prefix cache, which can then go back to its end.
            last, self._last = self._last if len(tokens) == 1 else None, None
            longer = last.tokens if last else self.tokens.copy()
            longer += tokens
            if first is None:
                first = len(self.tokens) if self._logits_all else -1
            self._last = self._compute(longer, first, continues=last, parks=len(tokens) == 1)
            self.tokens += tokens
            self._followed = None

    def extend_with_logits(self, tokens: Sequence[int], first: int) -> list[Floats]:
        """Add tokens, and hand over the logits after each of `tokens[first:]`, keeping none."""
        with self.locked():
            first += len(self.tokens)
            self.extend(tokens, first)
            return [self._rows.pop(position) for position in range(first, len(self.tokens))]

    def logits(self, position: int = -1) -> Floats:
        with self.locked():
            count = len(self.tokens)
            if not (isinstance(position, int | np.integer) and -count <= position < count):
                raise InputError(
                    f"The context has {count} tokens, and so no logits at {position!r:.40}. "
                    "Call eval first."
                )
            position %= count
            if position not in self._rows:
                self._compute(self.tokens[: None if self._logits_all else position + 1], position)
            return self._rows[position]

    def scored(self) -> range:
        """The positions whose logits a caller may expect."""
        return range(len(self.tokens))[0 if self._logits_all else -1 :]

    def chain(self, options: Mapping[str, Any], seed: Callable[[], int | None]) -> SamplerChain:
        """The sampler chain, kept while the options stay, since a sampler may have state."""
        if self._chain is None or self._chain[0] != options:
            sampling = SamplerContext(
                self._model.tokenizer, self.tokens, np.random.default_rng(seed())
            )
            samplers = self._inputs.params(options).sampling.samplers
            self._chain = dict(options), SamplerChain(samplers, sampling)
        return self._chain[1]

    def restart_sampling(self) -> None:
        self._chain = None

    def release(self) -> None:
        """Free the logits, and the samplers with their grammars."""
        self._rows, self._chain, self._last, self._followed = {}, None, None, None
        self._with_images = [], ()

    def _compute(
        self,
        tokens: list[int],
        first: int,
        *,
        continues: PoolingRequest | None = None,
        parks: bool = False,
    ) -> PoolingRequest:
        self._model.require("logits")
        self._model.check_length(tokens, what="The text")
        wanted = range(len(tokens))[first:]
        request = PoolingRequest(tokens, wanted)
        request.continues = weakref.ref(continues) if continues else None
        request.parks = parks
        self._model.run([request])
        if not self._logits_all:
            self._rows.clear()
        self._rows.update(zip(wanted, request.results[0], strict=True))
        return request
