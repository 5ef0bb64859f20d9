"""Text generation: the request that samples one answer to one prompt."""

import functools
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, LlamaloomWarning, UnsupportedError
from ...hookspecs import SamplerContext
from ...runtime.kv_cache import KVSnapshot
from ..cache_log import log
from ..decoding.batch_sampler import Choice, Forecast
from ..decoding.detokenizer import IncrementalDetokenizer, StopStrings
from ..decoding.logprobs import UNPREDICTED, Measured, line_up, measure, measure_among
from ..decoding.replies import Reply, ReplyParts
from ..decoding.sampler_chain import SamplerChain
from ..model import LoadedModel
from ..multimodal.image_spans import with_image_tokens
from ..results import Chunk, Completion, Finish, Timings, TokenLogprob, Usage
from ..scheduling.time_slice import LONG_SLICE, Resumable, TimeSlice
from ..state.disk_cache import DiskCache
from ..state.prompt_cache import load_from, store_in
from .base import Floats, Request
from .branch_points import CALL_INTERVAL, INTERVAL, branch_points, fallback_points
from .generation_params import Prompt, SamplingParams


@dataclass
class _EarlySample:
    """The outcome of sampling that began before `on_outputs`. It has none if its time ran out."""

    token: int | None = None
    error: BaseException | None = None


def generations(
    model: LoadedModel, prompts: Sequence[Prompt], params: SamplingParams
) -> list["GenerationRequest"]:
    """Make `n` requests for each prompt, seeded as they would be without the other prompts."""
    options, made = params.options, list[GenerationRequest]()
    model.require("logits")
    encodes = model.runner.plan.model.is_encoder_decoder
    if encodes and (options.context_shift or options.prompt_logprobs is not None):
        raise UnsupportedError("An encoder-decoder can neither shift nor score its prompt.")
    spare = (0 if options.max_tokens == 0 else 1) + (1 if encodes else 0)
    stops = StopStrings(options.stop)
    for number, prompt in enumerate(prompts):
        own = _for_images(params) if prompt.image_spans else params
        what = f"The prompt at index {number}" if len(prompts) > 1 else "The prompt"
        shown = prompt.tokens[:1] if own.options.context_shift else prompt.tokens
        model.check_length(shown, what=what, spare=spare)
        if prompt.reply and (model.runner.pages.checkpointed or log.isEnabledFor(logging.DEBUG)):
            prompt = replace(prompt, outline=prompt.reply.outline(prompt.tokens))
        for choice in range(options.n):
            seed = options.seed if options.seed is None or not choice else [options.seed, choice]
            random = np.random.default_rng(seed)
            made.append(GenerationRequest(model, prompt, own, stops, len(made), random))
    return made


def _for_images(params: SamplingParams) -> SamplingParams:
    if params.options.prompt_logprobs is not None:
        raise UnsupportedError("A prompt with images cannot be scored.")
    if params.options.context_shift:  # It may be a server's default.
        message = "context_shift has no effect on a prompt with images."
        warnings.warn(message, LlamaloomWarning, stacklevel=2)
    return replace(params, options=params.options.model_copy(update={"context_shift": False}))


class GenerationRequest(Request):
    """A request that samples tokens. It posts Chunks when streaming, and sets `completion`."""

    completion: Completion
    ended = False
    """Whether a token ended the answer. That token is no part of it."""
    ending: TokenLogprob | None = None
    """That token's log-probability, if those are wanted."""
    shifted = False
    computed = 0
    """How many of its tokens have run."""

    def __init__(
        self,
        model: LoadedModel,
        prompt: Prompt,
        params: SamplingParams,
        stops: StopStrings,
        index: int,
        random: np.random.Generator,
    ) -> None:
        super().__init__(with_image_tokens(prompt.tokens, prompt.image_spans), range(0))
        self._model, self._prompt, self._params, self.index = model, prompt, params, index
        self._options = options = params.options
        self._context = model.runner.plan.context
        if (start := model.runner.plan.model.start_token) is not None:
            self.num_encoder_tokens = len(self.tokens)
            self.tokens.append(start)
        elif prompt.outline and model.runner.pages.checkpointed:
            ends = model.tokenizer.end_tokens
            self.branch_points = branch_points(self.tokens, prompt.outline, ends)
            self.fallback_points = fallback_points(self.tokens, prompt.outline)
        self.image_spans, self.scales = prompt.image_spans, model.scales(options.lora)
        if isinstance(params.cache, DiskCache):
            self.cache_folder = params.cache.folder
        self._history = list(prompt.tokens)  # Unlike `tokens`, this is never shifted.
        form = prompt.reply
        sampling = SamplerContext(
            model.tokenizer, self._history, random, form.frame if form else None, options.min_keep
        )
        self._sampler = SamplerChain(params.samplers, sampling)
        # A template's own stop strings stand for an end token, so they count anywhere.
        self._detokenizer = IncrementalDetokenizer(StopStrings(form.stop if form else ()))
        self._reply = Reply(form, stops, constrained=self._sampler.constrained)
        self._stage = self._reply.stage
        self._shown = form.shown if form else ()
        self._forced: list[int] = []  # Tokens that the model has no say in.
        self._time = TimeSlice()
        self._sampling: Resumable[None] | None = None
        self._early: _EarlySample | None = None
        self._foreseen: Choice | None = None
        self._logprobs: list[TokenLogprob] = []
        self._sent_logprobs, self._sent_tokens = 0, len(prompt.tokens)
        self._measured: list[Measured] = [] if prompt.given else [UNPREDICTED]
        self._finish: Finish | None = None
        self._cached = self._drafted = self._accepted = 0
        self._created_at = time.perf_counter()
        self._started_at: float | None = None
        self._first_token_at: float | None = None

        readers = (
            options.logprobs,
            options.prompt_logprobs,
            params.callbacks.adjust,
            params.callbacks.should_stop,
        )
        self._only_samplers_read = all(reader is None for reader in readers)
        """Nothing but the samplers reads the logits."""
        # With one to spare, a stage that cuts the candidates does so as it would among all.
        needed = self._sampler.likeliest_needed or 0
        self.top_k_suffices = self._only_samplers_read and 0 < needed < model.runner.plan.gpu_top_k

        sampled = 0 if options.max_tokens == 0 else 1
        if len(self.tokens) + sampled > self._context:
            if options.prompt_logprobs is not None:
                raise InputError("prompt_logprobs needs a prompt that fits without a shift.")
            self._shift()
        self._score_prompt_until = len(self.tokens) - 1
        """The logits after each token before this one are of the prompt."""
        first = (
            self._score_prompt_until
            if options.prompt_logprobs is None
            else max(prompt.given - 1, 0)
        )
        self.output_positions = range(first, self._score_prompt_until + sampled)

    def load_snapshot(self, known: int) -> tuple[KVSnapshot, int] | None:
        cache = self._params.cache
        if cache is None:
            return None
        identity = self._model.identity(self.scales)
        tokens = self.tokens[: self.output_positions.start]
        return load_from(cache, identity, tokens, known, short_rope=self.short_rope)

    def save_snapshot(self, read: Callable[[], KVSnapshot]) -> None:
        if (cache := self._params.cache) is not None and (self.from_state or not self.cache_folder):
            store_in(cache, self._model.identity(self.scales), self.tokens, read())

    def start(self, reused: int) -> None:
        if self._started_at is None:
            self._cached, self._started_at = reused, time.perf_counter()
            if started := self._params.callbacks.started:
                started(self)

    def advance(self, length: int) -> None:
        self.computed = length
        if self._params.progress and self._started_at and not self._first_token_at:
            self._send(ReplyParts("", "", []))

    def describe_position(self, position: int) -> str:
        outline = None if self.shifted else self._prompt.outline
        return outline.describe(position) if outline else ""

    def max_draft_tokens(self) -> int:
        if self._first_token_at is None or not self.output_positions:
            return 0
        options, most = self._options, self._context - len(self.tokens) - 1
        if options.max_tokens > 0:
            generated = len(self._history) - len(self._prompt.tokens)
            most = min(most, options.max_tokens - generated - 1)
        return most if options.draft_max is None else min(most, options.draft_max)

    def on_drafts_verified(self, count: int, accepted: int) -> None:
        self._drafted += count
        self._accepted += accepted

    @property
    def will_sample(self) -> bool:
        length, generated = len(self.tokens), len(self._history) - len(self._prompt.tokens)
        return (
            self.output_positions == range(length - 1, length)
            and generated + 1 != self._options.max_tokens
            and length + 1 < self._context
        )

    def forecast(self) -> Forecast | None:
        return None if self._forced else self._sampler.forecast()

    def foresee(self, choice: Choice) -> None:
        self._foreseen = choice

    def sample_early(self, results: list[Floats]) -> int | None:
        self.advance(len(self.tokens))
        self._early = early = _EarlySample()
        try:
            self._take_outputs(len(self.tokens) - 1, results)
        except BaseException as error:
            early.error = error
        return early.token

    def on_outputs(self, position: int, results: list[Floats]) -> None:
        early, self._early = self._early, None
        if early is None:
            self._take_outputs(position, results)
        elif early.error:
            raise early.error
        elif early.token is not None:
            self.resume(LONG_SLICE)

    def resume(self, seconds: float) -> None:
        assert self._sampling
        self._time.begin(seconds)
        self.suspended = next(self._sampling, "done") is None

    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """The prompt's log-probabilities, which are known once prefill is done."""
        prompt, model = self._prompt, self._model
        complete = len(self._measured) == len(prompt.tokens) - prompt.given
        if self._options.prompt_logprobs is None or not complete:
            return None
        text = prompt.text or model.decode(prompt.tokens).decode(errors="replace")
        return line_up(model.tokenizer, prompt.tokens, text, self._measured)

    @property
    def stop_text(self) -> str:
        """The stop string that ended it, if one did."""
        return self._reply.stopped or self._detokenizer.stopped

    def so_far(self) -> tuple[Usage, Timings]:
        """The usage and timings up to now. Any thread may ask."""
        made, ended = self._created_at, time.perf_counter()
        started, first = self._started_at or ended, self._first_token_at or ended
        asked = len(self._prompt.tokens)
        generated = len(self._history) - asked
        usage = Usage(asked, self._cached, generated, self._drafted, self._accepted)
        return usage, Timings(started - made, first - started, ended - first)

    def finish(self) -> None:
        del self._sampler, self._sampling  # They hold logits, and a group keeps its requests.
        rest = self._detokenizer.push(b"", final=True)
        cut = not (self.ended or self._detokenizer.stopped)
        last, whole = self._reply.add(rest, final=True, cut=cut), self._reply.whole()
        if self.stop_text:
            self._finish, length = "stop", self._reply.settled
            self._logprobs = [entry for entry in self._logprobs if entry.offset < length]
        elif self._logprobs and self._detokenizer.latest:  # The answer ends within a character.
            self._logprobs[-1] = replace(
                self._logprobs[-1], text=self._logprobs[-1].text + self._detokenizer.latest
            )
        usage, timings = self.so_far()
        answer = self._history[len(self._prompt.tokens) :]
        finish = self._finish or ("cancelled" if self.group.cancelled else "length")
        self.completion = Completion(
            text=whole.text,
            reasoning_content=whole.reasoning,
            tool_calls=whole.calls,
            tokens=answer,
            finish_reason="tool_calls" if whole.calls and self.ended else finish,
            usage=usage,
            timings=timings,
            logprobs=None if self._options.logprobs is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs(),
            output_type=self._params.output_type,
        )
        if finished := self._params.callbacks.finished:
            finished(self.completion)
        self._send(last, self.completion)

    def _take_outputs(self, position: int, results: list[Floats]) -> None:
        if len(results) > 1:  # The GPU computed the top k: logits, and their token ids.
            self._score_prompt_until = 0
            if self._foreseen:  # Nothing will look at the logits.
                return self._start_sampling(results[0][0])
            order = results[1][0].argsort()
            return self._start_sampling(results[0][0][order], results[1][0][order].astype(np.intp))
        for at, logits in enumerate(results[0], position):
            if at < self._score_prompt_until:
                top = self._options.prompt_logprobs or 0
                self._measured.append(measure(logits, self.tokens[at + 1], top))
            else:
                self._score_prompt_until = 0
                self._start_sampling(logits)
        return None

    def _start_sampling(self, logits: Floats, ids: NDArray[np.intp] | None = None) -> None:
        self._sampling = self._sample(logits, ids)
        self.resume(LONG_SLICE)

    def _sample(self, logits: Floats, ids: NDArray[np.intp] | None) -> Resumable[None]:
        adjust, history = self._params.callbacks.adjust, self._history
        raw = logits if self._options.logprobs is None or not adjust else logits.copy()
        if adjust:
            logits = adjust(history, logits, len(history) - len(self._prompt.tokens))
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        waiting, foreseen, self._foreseen = len(self.tokens), self._foreseen, None
        self._force_end_of_reasoning()
        if self._forced:
            token = self._forced.pop(0)
        elif foreseen:
            token = self._sampler.adopt(foreseen)
        else:
            token = yield from self._sampler.choose(logits, ids, self._time)
        if self._early:  # The rest can wait until the next step is launched.
            self._early.token = token
            yield
        going, forced = self._accept(token, raw, logits), list[int]()
        # Forced tokens need no logits, so they run together in the next step.
        forcing = self._only_samplers_read and (self._forced or self._sampler.can_force)
        while going and forcing and not self.rewritten:
            if not self._time.left:
                yield
            if not forced:
                forced = self._forced or list((yield from self._sampler.forced(self._time)))
            if not forced:
                break
            going = self._accept(forced.pop(0), raw, logits)
        if going:
            self.output_positions = range(len(self.tokens) - 1, len(self.tokens))
        else:
            del self.tokens[waiting:]

    def _force_end_of_reasoning(self) -> None:
        if not self._forced and (closing := self._reply.overdue()) and self._detokenizer.whole:
            encode = functools.partial(self._model.tokenizer.encode_exactly, special=True)
            mark = encode(closing[1])  # The model may have begun it.
            begun = max(n for n in range(len(mark)) if not n or self._history[-n:] == mark[:n])
            self._forced = mark[begun:] if begun else encode("".join(closing))

    def _accept(self, token: int, raw: Floats, logits: Floats) -> bool:
        """Return whether the answer goes on."""
        options, callbacks, history = self._options, self._params.callbacks, self._history
        tokenizer = self._model.tokenizer
        if token in tokenizer.end_tokens:
            self._finish, self.ended = "stop", True
            if options.logprobs is not None:
                self.ending = self._logprob(token, "", raw)
            return False

        history.append(token)
        if callbacks.piece and token not in self._shown:
            text = self._detokenizer.push(callbacks.piece(history))
        else:
            text = self._detokenizer.push(tokenizer.piece(token, special=token in self._shown))
        if options.logprobs is not None:
            self._logprobs.append(self._logprob(token, self._detokenizer.latest, raw))
        if text and any(parts := self._reply.add(text)):
            self._send(parts)

        full = len(self.tokens) + 1 >= self._context
        if self.stop_text or (callbacks.should_stop and callbacks.should_stop(history, logits)):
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
            elif self.branch_points:
                self._mark_reply()
        return self._finish is None

    def _mark_reply(self) -> None:
        """The next prompt may spell what follows the reasoning, or a call, in another way."""
        length, (reasoning, calls) = len(self.tokens), self._reply.stage
        if self._stage != (reasoning, calls) and not reasoning:
            self.branch_points |= {length}
        elif length % (CALL_INTERVAL if calls else INTERVAL) == 0:
            self.fallback_points |= {length}
        self._stage = reasoning, calls

    def _logprob(self, token: int, text: str, raw: Floats) -> TokenLogprob:
        before, top = self._logprobs[-1] if self._logprobs else None, self._options.logprobs or 0
        offset = before.offset + len(before.text) if before else 0
        if self._params.after_sampling:
            return TokenLogprob(
                token, text, offset, *measure_among(self._sampler.drawn_from, token, top)
            )
        return TokenLogprob(token, text, offset, *measure(raw, token, top))

    def _send(self, parts: ReplyParts, completion: Completion | None = None) -> None:
        """A token's log-probability goes out with the first of its text."""
        if self._params.stream:
            unsent = self._logprobs[self._sent_logprobs :]
            due = [entry for entry in unsent if completion or entry.offset < self._reply.settled]
            self._sent_logprobs += len(due)
            logprobs = None if self._options.logprobs is None else due
            tokens, self._sent_tokens = self._history[self._sent_tokens :], len(self._history)
            self.group.post(Chunk(self.index, parts.text, tokens, logprobs, completion, *parts[1:]))

    def _shift(self) -> None:
        """Context shift: keep the first tokens, and fill half of the rest with the latest.

        These run again in their new places. Moving their keys would be quicker, but they would
        still reflect the forgotten tokens, and a recurrent state cannot be moved at all.
        """
        asked = len(self._prompt.tokens) if self._options.keep < 0 else self._options.keep
        keep = min(asked + self._model.tokenizer.adds_bos, max(self._context - 4, 0))
        self.tokens[keep:] = self.tokens[-max(1, (self._context - keep) // 2) :]
        self.shifted = True
