"""One answer to one prompt."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..config.options import RequestOptions
from ..errors import InputError
from ..hookspecs import Sampler, SamplerContext
from ..runtime.pool import Memory
from .caches import PromptCache, recall_from, store_in
from .jobs import Floats, Job
from .logprobs import UNPREDICTED, Measured, line_up, measure
from .model import LoadedModel
from .results import Chunk, Completion, Finish, Timings, TokenLogprob, Usage
from .sampling import SamplerChain
from .text import TextStream


@dataclass(frozen=True)
class Callbacks:
    """A caller's own code. The first two get the tokens so far and the latest logits."""

    adjust: Callable[[list[int], Floats, int | None], Floats] | None = None
    """It also gets the length of the answer so far, if that is known."""
    should_stop: Callable[[list[int], Floats], bool] | None = None
    piece: Callable[[list[int]], bytes] | None = None
    """The bytes of the last of some tokens, in place of the tokenizer's."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    """What the tokens were made from, if they were."""
    given: int = 0
    """How many of the first tokens need no log-probability."""


@dataclass(frozen=True)
class Recipe:
    """What all the answers of a call share."""

    options: RequestOptions
    samplers: Sequence[Sampler]
    callbacks: Callbacks = Callbacks()
    cache: PromptCache | None = None
    stream: bool = False


def generations(
    model: LoadedModel, prompts: Sequence[Prompt], recipe: Recipe
) -> list["Generation"]:
    """`n` for each prompt. Each has the seed that it would have without the other prompts."""
    options, made = recipe.options, list[Generation]()
    model.require("logits")
    for number, prompt in enumerate(prompts):
        what = f"The prompt at index {number}" if len(prompts) > 1 else "The prompt"
        shown = prompt.tokens[:1] if options.context_shift else prompt.tokens
        model.check_length(shown, what=what, spare=options.max_tokens != 0)
        for choice in range(options.n):
            seed = options.seed if options.seed is None or not choice else [options.seed, choice]
            made.append(Generation(model, prompt, recipe, len(made), np.random.default_rng(seed)))
    return made


class Generation(Job):
    """It posts Chunks if the recipe streams, and leaves its `completion`."""

    completion: Completion

    def __init__(
        self,
        model: LoadedModel,
        prompt: Prompt,
        recipe: Recipe,
        index: int,
        random: np.random.Generator,
    ) -> None:
        super().__init__(list(prompt.tokens), range(0))
        self._model, self._prompt, self._recipe, self._index = model, prompt, recipe, index
        self._options = options = recipe.options
        self._context = model.runner.plan.context
        self._history = list(prompt.tokens)  # Unlike `tokens`, this is never shifted.
        sampling = SamplerContext(model.tokenizer, self._history, random)
        self._choose = SamplerChain(recipe.samplers, sampling)
        self._text, self._parts, self._sent = TextStream(options.stop), list[str](), 0
        self._logprobs: list[TokenLogprob] = []
        self._sent_logprobs, self._sent_tokens = 0, len(prompt.tokens)
        self._measured: list[Measured] = [] if prompt.given else [UNPREDICTED]
        self._finish: Finish | None = None
        self._cached = 0
        self._moments = [time.perf_counter()]  # Then those of the start and of the first token.

        self.shortlist = self._needs_at_most(model.runner.plan.top)

        if len(self.tokens) + (options.max_tokens != 0) > self._context:
            if options.prompt_logprobs is not None:
                raise InputError("prompt_logprobs needs a prompt that fits without a shift.")
            self._shift()
        self._last = len(self.tokens) - 1
        """The logits after each token before this one are of the prompt."""
        first = self._last if options.prompt_logprobs is None else max(prompt.given - 1, 0)
        self.wanted = range(first, self._last + (options.max_tokens != 0))

    def recall(self, known: int) -> tuple[Memory, int] | None:
        cache = self._recipe.cache
        if cache is None:
            return None
        return recall_from(cache, self._model.identity, self.tokens[: self.wanted.start], known)

    def keep(self, read: Callable[[], Memory]) -> None:
        if (cache := self._recipe.cache) is not None:
            store_in(cache, self._model.identity, self.tokens, read())

    def start(self, reused: int) -> None:
        if len(self._moments) == 1:
            self._cached = reused
            self._moments.append(time.perf_counter())

    def take(self, position: int, results: list[Floats]) -> None:
        if len(results) > 1:
            order = results[1][0].argsort()
            self._last = 0
            return self._answer(results[0][0][order], results[1][0][order].astype(np.intp))
        for at, logits in enumerate(results[0], position):
            if at < self._last:
                top = self._options.prompt_logprobs or 0
                self._measured.append(measure(logits, self.tokens[at + 1], top))
            else:
                self._last = 0
                self._answer(logits)
        return None

    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """They are known from the first token on."""
        prompt, model = self._prompt, self._model
        complete = len(self._measured) == len(prompt.tokens) - prompt.given
        if self._options.prompt_logprobs is None or not complete:
            return None
        text = prompt.text or model.decode(prompt.tokens).decode(errors="replace")
        return line_up(model.tokenizer, prompt.tokens, text, self._measured)

    def finish(self) -> None:
        rest = self._text.push(b"", final=True)
        if self._text.stopped:
            length = self._sent + len(rest)
            self._logprobs = [entry for entry in self._logprobs if entry.offset < length]
        elif self._logprobs and self._text.latest:  # The answer ends within a character.
            self._logprobs[-1] = replace(
                self._logprobs[-1], text=self._logprobs[-1].text + self._text.latest
            )
        made, started, first, ended = (*self._moments, *[time.perf_counter()] * 3)[:4]
        answer = self._history[len(self._prompt.tokens) :]
        self.completion = Completion(
            text="".join(self._parts) + rest,
            tokens=answer,
            finish_reason=self._finish or ("cancelled" if self.call.cancelled else "length"),
            usage=Usage(len(self._prompt.tokens), self._cached, len(answer)),
            timings=Timings(started - made, first - started, ended - first),
            logprobs=None if self._options.logprobs is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs(),
        )
        self._send(rest, self.completion)

    def _needs_at_most(self, count: int) -> bool:
        """Whether so many of the largest logits are all that it looks at."""
        options, callbacks = self._options, self._recipe.callbacks
        needed = self._choose.likeliest_needed
        readers = options.logprobs, options.prompt_logprobs, callbacks.adjust, callbacks.should_stop
        if needed is None or any(reader is not None for reader in readers):
            return False
        # With one to spare, a stage that cuts to `needed` does so here as it would among all.
        return 0 < needed + options.ignore_eos * len(self._model.tokenizer.end_tokens) < count

    def _answer(self, logits: Floats, ids: NDArray[np.intp] | None = None) -> None:
        options, callbacks, history = self._options, self._recipe.callbacks, self._history
        tokenizer = self._model.tokenizer
        raw = logits if options.logprobs is None else logits.copy()
        if options.ignore_eos and ids is None:
            logits[list(tokenizer.end_tokens)] = -np.inf
        elif options.ignore_eos and ids is not None:
            logits[[token in tokenizer.end_tokens for token in ids.tolist()]] = -np.inf
        if callbacks.adjust:
            logits = callbacks.adjust(history, logits, len(history) - len(self._prompt.tokens))
        token = self._choose(logits, ids)
        if len(self._moments) == 2:
            self._moments.append(time.perf_counter())
        if token in tokenizer.end_tokens:
            self._finish = "stop"
            return

        history.append(token)
        text = self._text.push(
            callbacks.piece(history) if callbacks.piece else tokenizer.piece(token)
        )
        if options.logprobs is not None:
            before = self._logprobs[-1] if self._logprobs else None
            offset = before.offset + len(before.text) if before else 0
            measured = measure(raw, token, options.logprobs)
            self._logprobs.append(TokenLogprob(token, self._text.latest, offset, *measured))
        if text:
            self._send(text)

        full = len(self.tokens) + 1 >= self._context
        if self._text.stopped or (callbacks.should_stop and callbacks.should_stop(history, logits)):
            self._finish = "stop"
        elif len(history) - len(self._prompt.tokens) == options.max_tokens or (
            full and (not options.context_shift or options.max_tokens == -2)
        ):
            self._finish = "length"
        else:
            self.tokens.append(token)
            if full:
                self._shift()
                self.rewritten = True
            self.wanted = range(len(self.tokens) - 1, len(self.tokens))

    def _send(self, text: str, completion: Completion | None = None) -> None:
        """A token's log-probability goes out with the first of its text."""
        self._parts.append(text)
        self._sent += len(text)
        if self._recipe.stream:
            unsent = self._logprobs[self._sent_logprobs :]
            due = [entry for entry in unsent if completion or entry.offset < self._sent]
            self._sent_logprobs += len(due)
            logprobs = None if self._options.logprobs is None else due
            tokens, self._sent_tokens = self._history[self._sent_tokens :], len(self._history)
            self.call.post(Chunk(self._index, text, tokens, logprobs, completion))

    def _shift(self) -> None:
        """Keep the first tokens, and fill half of the remaining room with the latest.

        These run again in their new places. Moving their keys would be quicker, but they would
        still reflect the forgotten tokens, and a recurrent state cannot be moved at all.
        """
        asked = len(self._prompt.tokens) if self._options.keep < 0 else self._options.keep
        keep = min(asked + self._model.tokenizer.adds_bos, max(self._context - 4, 0))
        self.tokens[keep:] = self.tokens[-max(1, (self._context - keep) // 2) :]
