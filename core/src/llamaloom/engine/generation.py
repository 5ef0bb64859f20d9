"""One answer to one prompt."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..config.options import GenerationOptions
from ..errors import InputError
from ..hookspecs import Sampler, SamplerContext
from ..runtime.runner import Cancelled, check_tokens
from .model import LoadedModel
from .sampling import SamplerChain
from .text import TextStream

Logits = NDArray[np.float32]
Finish = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Callbacks:
    """A caller's own code. The first two get the tokens so far and the latest logits."""

    adjust: Callable[[list[int], Logits], Logits] | None = None
    should_stop: Callable[[list[int], Logits], bool] | None = None
    cancelled: Callable[[], bool] | None = None


@dataclass
class Timings:
    prompt_tokens: int = 0
    """Those that were run, and not found in memory."""
    prompt_seconds: float = 0.0
    steps: int = 0
    """One for each token after the first, which comes with the prompt."""
    step_seconds: float = 0.0

    def __str__(self) -> str:
        return (
            f"prompt: {_rate(self.prompt_tokens, self.prompt_seconds)}; "
            f"generation: {_rate(self.steps, self.step_seconds)}"
        )


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens in {seconds:.2f} s ({tokens / (seconds or 1):.1f} tokens/s)"


class Generation:
    """Iterate over it for the answer's text. The prompt is checked at once."""

    def __init__(
        self,
        model: LoadedModel,
        prompt: Sequence[int],
        options: GenerationOptions,
        samplers: Sequence[Sampler],
        callbacks: Callbacks | None = None,
    ) -> None:
        check_tokens(prompt, model.vocab_size)
        if len(prompt) == 0:
            raise InputError("The prompt is empty, and the model has no start token. Give a text.")
        room = model.runner.plan.context - len(prompt)
        if room <= 0:
            raise model.overflow(len(prompt))
        self.tokens = [int(token) for token in prompt]
        """The prompt, then the answer so far, without the token that ended it."""
        self.prompt_length = len(prompt)
        self.finish: Finish | None = None
        self.timings = Timings()
        self._model = model
        self._limit = room if options.max_tokens < 0 else min(room, options.max_tokens)
        self._text = TextStream(options.stop)
        self._callbacks = callbacks or Callbacks()
        random = np.random.default_rng(options.seed)
        self._choose = SamplerChain(samplers, SamplerContext(model.tokenizer, self.tokens, random))

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def __iter__(self) -> Iterator[str]:
        while self.finish is None:
            if self.answer_length == self._limit:
                self.finish = "length"
            elif self._callbacks.cancelled and self._callbacks.cancelled():
                self.finish = "cancelled"
            elif text := self._timed_step():
                yield text
        if text := self._text.push(b"", final=True):
            yield text

    def _timed_step(self) -> str:
        first = self.answer_length == 0
        unseen = self.prompt_length - self._model.reusable(self.tokens) if first else 0
        started = time.perf_counter()
        try:
            text = self._step()
        except Cancelled:
            self.finish = "cancelled"
            return ""
        seconds = time.perf_counter() - started
        if first:
            self.timings.prompt_tokens, self.timings.prompt_seconds = unseen, seconds
        else:
            self.timings.steps += 1
            self.timings.step_seconds += seconds
        return text

    def _step(self) -> str:
        callbacks, tokenizer = self._callbacks, self._model.tokenizer
        logits = self._model.logits_after(self.tokens, cancelled=callbacks.cancelled)
        if callbacks.adjust:
            logits = callbacks.adjust(self.tokens, logits)
        token = self._choose(logits)
        if token in tokenizer.end_tokens:
            self.finish = "stop"
            return ""
        self.tokens.append(token)
        text = self._text.push(tokenizer.piece(token))
        if self._text.stopped or (
            callbacks.should_stop and callbacks.should_stop(self.tokens, logits)
        ):
            self.finish = "stop"
        return text
