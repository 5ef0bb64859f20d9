"""Requests, and the groups through which their results reach the caller."""

import math
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ComputeError, InputError
from ...runtime.kv_cache import KVSnapshot
from ..decoding.batch_sampler import Choice, Forecast
from ..multimodal.image_spans import ImageSpan
from ..state.disk_sequence import DiskScope
from ..state.folder import CacheFolder

Floats = NDArray[np.float32]
_END = object()


def forked() -> ComputeError:
    return ComputeError("The process forked while the model was running. Load it again.")


class Request:
    """The base of all requests: one sequence's tokens, and the positions that give outputs.

    A request is finished when all its tokens have run. The engine loop calls its methods, and an
    exception in one fails only the request's group.
    """

    output_names: tuple[str, ...] = ("logits",)
    """The names of the model's outputs that it reads."""
    segments: Sequence[int] | None = None
    cache_salt: Hashable = None
    """Only requests with the same salt share cached prefixes. The server salts by API key."""
    scales: tuple[float, ...] | None = None
    """The scale of each LoRA adapter. If this is None, submitting sets the model's."""
    short_rope = False
    """Whether its keys are rotated with LongRoPE's short factors."""
    short_rope_limit = 0
    """`ModelTraits.short_rope_limit`, which submitting sets."""
    image_spans: Sequence[ImageSpan] = ()
    """The prompt's images, in order. Their tokens are in no vocabulary."""
    uses_prefix_cache = True
    """Whether it may start from the prefix cache."""
    cache_folder: CacheFolder | None = None
    """The disk cache that it brings along, if the model has none."""
    disk_scope: DiskScope | None = None
    """Its part of the disk cache, which submitting sets."""
    from_state = False
    """Whether it starts from a loaded state, whose numbers may have been rounded otherwise.

    Its pages then have a tree of their own in the prefix cache, and stay out of the disk cache.
    """
    num_encoder_tokens = 0
    """For an encoder-decoder: how many of the first tokens are the encoder's."""
    branch_points: frozenset[int] = frozenset()
    """Lengths at which a later prompt is likely to diverge from its tokens."""
    fallback_points: frozenset[int] = frozenset()
    """Lengths at which a checkpoint limits the loss if a later prompt diverges elsewhere."""
    top_k_suffices = False
    """The plan's `top` largest logits will do. `on_outputs` may get those and their tokens."""
    rewritten = False
    """Set this after changing tokens that have run."""
    suspended = False
    """Set this if `on_outputs` has more to do. Until `resume` clears it, it is in no step."""
    admission_order: float = math.inf
    """Its rank among all requests, by when they were first considered for admission."""
    isolated_until = 0
    """The length up to which it runs alone, because it may be the source of a NaN."""
    continues: "weakref.ref[Request] | None" = None
    """An ended request whose tokens it starts with, and whose sequence it may take over."""
    parks = False
    """Whether its sequence stays in the KV cache until the next request, which may continue it.

    That spares the prefix cache's work, which grows with the length.
    """
    group: "RequestGroup"

    def __init__(self, tokens: list[int], output_positions: range) -> None:
        self.tokens = tokens
        self.output_positions = output_positions
        """The positions that still need outputs. No cached prefix is reused past their start."""

    @property
    def cache_key(self) -> Hashable:
        """The key of its tree in the prefix cache."""
        return self.cache_salt, self.scales, self.short_rope, self.from_state

    @property
    def outgrew_short_rope(self) -> bool:
        """As in transformers, all its tokens must then run again with LongRoPE's long factors."""
        return self.short_rope and len(self.tokens) > self.short_rope_limit

    def choose_rope(self) -> None:
        """Set `short_rope` by its length. It must not be running."""
        self.short_rope = 0 < len(self.tokens) <= self.short_rope_limit

    def vocabulary_tokens(self) -> list[int]:
        """Its tokens, with pad tokens for those of images."""
        tokens = list(self.tokens)
        for span in self.image_spans:
            tokens[span.start : span.end] = [span.pad_token] * (span.end - span.start)
        return tokens

    def describe_position(self, position: int) -> str:
        """For the log: where in a chat one of its tokens is, if that is known. It has no text."""
        return ""

    def max_draft_tokens(self) -> int:
        """How many draft tokens may be proposed for it in this step."""
        return 0

    def on_drafts_verified(self, count: int, accepted: int) -> None:
        """Called after `count` draft tokens were verified."""

    @property
    def will_sample(self) -> bool:
        """Whether it expects to add a token after its last one's outputs, and to go on from that.

        If so, overlap scheduling may put it in the next step before `on_outputs`.
        """
        return False

    def forecast(self) -> Forecast | None:
        """How a `BatchSampler` can predict that token, if it can. This changes nothing."""
        return None

    def foresee(self, choice: Choice) -> None:
        """Called before `on_outputs` if its `forecast` has settled the token."""

    def sample_early(self, results: list[Floats]) -> int | None:
        """Choose that token, if that is quick. `on_outputs` follows with the same results."""
        return None

    def load_snapshot(self, cached: int) -> tuple[KVSnapshot, int] | None:
        """A saved KV snapshot of more than `cached` of its first tokens, and of how many."""
        return None

    def start(self, reused: int) -> None:
        """Called on admission, and again after a preemption, with the cached prefix's length."""

    def advance(self, length: int) -> None:
        """Called after a step, with the number of its tokens that have run."""

    def on_outputs(self, position: int, results: list[Floats]) -> None:
        """Take each output's rows from `position` on. This may add tokens and output positions."""

    def resume(self, seconds: float) -> None:
        """Go on with the work of `on_outputs`, for about so long."""

    def save_snapshot(self, read: Callable[[], KVSnapshot]) -> None:
        """Called where its KV cache is worth saving. `read` makes the snapshot."""

    def finish(self) -> None:
        """Called when the request has ended or was cancelled."""


class RequestGroup:
    """Requests that were submitted together. Iterating gives what they post, until all end."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.cache_salt = requests[0].cache_salt if requests else None
        self.cancelled = False
        self.on_abandon: Callable[[RequestGroup], None] = lambda _: None
        self.on_cancel: Callable[[], None] = lambda: None
        self.on_end: Callable[[RequestGroup], None] = lambda _: None
        self.left = len(requests)
        """The number of requests that have not ended."""
        self._process = os.getpid()
        self._error: BaseException | None = None
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake: Callable[[], None] | None = None
        self._throttled = False
        for request in requests:
            request.group = self
        if not requests:
            self.post(_END)

    @property
    def pending(self) -> bool:
        """Whether an event is ready to be read."""
        return not self._events.empty()

    def cancel(self) -> None:
        """Cancel the requests, and perhaps the step in flight. Any thread may call this."""
        if self.left and not self.cancelled:
            self.abandon()
            self.on_cancel()

    def abandon(self) -> None:
        """Cancel it from the next step on. This touches no native memory, so a finalizer may."""
        if self.left and not self.cancelled:
            self.cancelled = True
            self.on_abandon(self)

    def post(self, event: object) -> None:
        self._events.put(event)
        if (wake := self._wake) and (event is _END or not self._throttled):
            wake()

    def end(self, request: Request, error: BaseException | None = None) -> None:
        """Note that the scheduler has finished a request. An error cancels the others."""
        del request.group
        self.left -= 1
        if error and not self._error:
            self._error = error
            self.abandon()
        if not self.left:
            self.on_end(self)
            self.post(_END)

    def __iter__(self) -> Iterator[Any]:
        try:
            while (event := self._next()) is not _END:
                yield event
        finally:
            self.cancel()
        self._raise_any_error()

    def __aiter__(self) -> AsyncGenerator[Any, None]:
        return self.events()

    async def events(self, *, rest: Callable[[], float] | None = None) -> AsyncGenerator[Any, None]:
        """Yield what is posted. A reader that has caught up sleeps for `rest()`, or to the end.

        This throttles wake-ups: each takes a core from a compute thread, and stalls the others.
        """
        import asyncio

        loop, posted = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(posted.set)
            except RuntimeError:  # The loop was closed, so nobody listens.
                self.abandon()

        if self._wake:
            raise InputError("Another task is reading this stream. Give each its own.")
        self._wake, self._throttled = wake, False
        try:
            while True:
                posted.clear()
                if self.pending or self._process != os.getpid():
                    if (event := self._next()) is _END:
                        break
                    self._throttled = rest is not None
                    yield event
                elif rest and self._throttled:
                    timer = loop.call_later(rest(), posted.set)
                    await posted.wait()
                    timer.cancel()
                    self._throttled = False
                else:
                    await posted.wait()
        finally:
            self._wake = None
            self.cancel()
        self._raise_any_error()

    def _next(self) -> object:
        if self._process != os.getpid() and self.left:
            raise forked()
        return self._events.get()

    def _raise_any_error(self) -> None:
        self._events.put(_END)  # For whoever iterates again.
        if self._error:
            raise self._error
