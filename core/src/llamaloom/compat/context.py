"""The one running text that `Llama.eval` adds to and `Llama.sample` continues."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..api.input_processor import InputProcessor
from ..engine.decoding.sampler_chain import SamplerChain
from ..engine.requests.base import Floats
from ..engine.requests.pooling_request import PoolingRequest
from ..errors import InputError
from ..hookspecs import SamplerContext
from ..memory import common_length


class Context:
    """The tokens of the running text. Their KV cache is in the prefix cache, or is recomputed."""

    def __init__(self, inputs: InputProcessor, *, logits_all: bool) -> None:
        self.tokens: list[int] = []
        self._lock = threading.RLock()
        self._inputs, self._model, self._logits_all = inputs, inputs.model, logits_all
        self._rows: dict[int, Floats] = {}  # The logits after a position.
        self._chain: tuple[dict[str, Any], SamplerChain] | None = None

    def locked(self) -> AbstractContextManager[object]:
        self._model.loop.refuse_callbacks()
        return self._lock

    def become(self, tokens: Sequence[int]) -> None:
        with self.locked():
            kept = common_length(self.tokens, tokens) if self._rows else 0
            self._rows = {position: row for position, row in self._rows.items() if position < kept}
            self.tokens[:] = tokens

    def extend(self, tokens: Sequence[int]) -> None:
        with self.locked():
            if tokens:
                self._compute([*self.tokens, *tokens], len(self.tokens) if self._logits_all else -1)
                self.tokens += tokens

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
        self._rows, self._chain = {}, None

    def _compute(self, tokens: list[int], first: int) -> None:
        self._model.require("logits")
        self._model.check_length(tokens, what="The text")
        wanted = range(len(tokens))[first:]
        self._model.run([request := PoolingRequest(tokens, wanted)])
        if not self._logits_all:
            self._rows.clear()
        self._rows.update(zip(wanted, request.results[0], strict=True))
