"""Requests that save a sequence's KV cache as a state, or load one.

A state has the KV cache of all its tokens but the last. That one runs again for its logits, which
are then right for whichever kernels load it, and take no room in the file.
"""

from collections.abc import Callable, Sequence

from ...errors import InputError, StateError
from ...runtime.kv_cache import KVSnapshot
from ..lora import Scales
from ..model import LoadedModel
from ..multimodal.image_spans import (
    FIRST_IMAGE_TOKEN,
    ImageSpan,
    has_image_tokens,
    with_image_tokens,
)
from ..state.disk_sequence import DiskSequence
from ..state.format import Header, State, pack_state, unpack_state
from .base import Request


class StateTransfer(Request):
    """A request that loads `snapshot` into the prefix cache, or if that is None, takes one.

    A state holds no pixels. So tokens with images can be computed only with their `image_spans`.
    """

    def __init__(
        self,
        model: LoadedModel,
        tokens: list[int],
        snapshot: KVSnapshot | None,
        scales: Scales | None = None,
        image_spans: Sequence[ImageSpan] = (),
    ) -> None:
        if not model.runner.plan.model.decoder_only:
            raise InputError(f"{model.file.path} reads each text as a whole, and has no state.")
        if tokens:
            model.check_length(tokens, what="The state")
        length = snapshot.length if snapshot else max(len(tokens) - 1, 0)
        if image_spans and (last := image_spans[-1]).bidirectional and length < last.end:
            length = last.start  # Its tokens need each other.
        super().__init__(tokens[:length], range(length, length))
        self.image_spans = image_spans
        self.snapshot, self.scales = snapshot, scales or model.runner.scales
        self.output_names = (model.runner.plan.signature.result,)

    def load_snapshot(self, known: int) -> tuple[KVSnapshot, int] | None:
        snapshot = self.snapshot
        return (snapshot, snapshot.length) if snapshot and snapshot.length > known else None

    def start(self, reused: int) -> None:
        if reused < len(self.tokens) and not self.image_spans and has_image_tokens(self.tokens):
            raise StateError(
                "The KV cache of this prompt must be computed again, and a state does not hold its "
                "images. Send the prompt with its images."
            )

    def save_snapshot(self, read: Callable[[], KVSnapshot]) -> None:
        if self.snapshot is None and (snapshot := read()).length == len(self.tokens):
            self.snapshot = snapshot


class PrefixEviction(Request):
    """A request that removes some tokens' pages from the prefix cache and the disk cache."""

    def __init__(self, model: LoadedModel, tokens: list[int], scales: Scales | None) -> None:
        super().__init__([], range(0))
        self.scales, self._runner = scales, model.runner
        self._cache, self._forgotten = (
            model.loop.batch_scheduler.kv_cache_manager.prefix_cache,
            tokens,
        )

    def start(self, reused: int) -> None:
        for short_rope in True, False:
            self.short_rope = short_rope
            for from_state in True, False:
                self.from_state = from_state
                self._cache.forget(self.cache_key, self._forgotten)
            if scope := self.disk_scope:
                DiskSequence(scope, self._runner, self._forgotten, short_rope=short_rope).discard()


def save_state(
    model: LoadedModel,
    tokens: Sequence[int],
    image_spans: Sequence[ImageSpan] = (),
    *,
    seed: int | None = None,
) -> State:
    """Save the KV cache of some tokens. Any that were evicted are recomputed."""
    tokens = with_image_tokens(tokens, image_spans)
    model.run([request := StateTransfer(model, tokens, None, image_spans=image_spans)])
    assert request.snapshot
    return pack_state(model.identity(request.scales), tokens, request.snapshot, seed=seed)


def load_state(model: LoadedModel, state: State) -> Header:
    """Load a state into the prefix cache."""
    header, snapshot = unpack_state(state, model.identity(scales := model.runner.scales))
    model.run([StateTransfer(model, checked_tokens(model, header), snapshot, scales)])
    return header


def checked_tokens(model: LoadedModel, header: Header) -> list[int]:
    """A state's tokens, once each is known to be in the vocabulary or a part of an image."""
    model.checked(token for token in header.tokens if token < FIRST_IMAGE_TOKEN)
    return list(header.tokens)
