"""The spans of tokens that images take in a sequence, and their M-RoPE positions."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

FIRST_IMAGE_TOKEN = 1 << 127
"""The numbers from this one on stand for parts of images."""


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """A run of tokens whose embeddings come from a vision encoder."""

    start: int
    end: int
    digest: int
    """A hash of the encoder, the image and the tile."""
    pad_token: int
    """The token of the vocabulary that stands in for each of its tokens."""
    bidirectional: bool
    """Whether its tokens all attend to each other, so that it must run in one step."""
    places: Sequence[Sequence[int]]
    """Each token's place on M-RoPE's four axes, or nothing if it counts as a text's does."""
    embed: Callable[[Hashable], NDArray[np.float32]]
    """Gives its embeddings, cached for a cache salt. Only the engine loop may call it."""

    @functools.cached_property
    def saved_positions(self) -> int:
        """How far M-RoPE lags behind the count of tokens after it. It goes on past its highest."""
        return self.end - 1 - max(map(max, self.places)) if self.places else 0

    @property
    def tokens(self) -> list[int]:
        """Numbers beyond any vocabulary. With these, every cache tells images apart by itself."""
        first = (self.digest | FIRST_IMAGE_TOKEN) << 20
        return list(range(first, first + self.end - self.start))


def has_image_tokens(tokens: Sequence[int]) -> bool:
    return max(tokens, default=0) >= FIRST_IMAGE_TOKEN


def with_image_tokens(tokens: Sequence[int], image_spans: Sequence[ImageSpan]) -> list[int]:
    """A prompt's tokens, with each image's own in place of its pad tokens."""
    own = list(tokens)
    for span in image_spans:
        own[span.start : span.end] = span.tokens
    return own


def mrope_positions(image_spans: Sequence[ImageSpan], positions: range) -> list[Sequence[int]]:
    """These tokens' places on M-RoPE's four axes. A text has the same on each."""
    found: list[Sequence[int]] = []
    saved, at = 0, positions.start
    for span in image_spans:
        if not span.places or span.start >= positions.stop:
            break
        found += [(position - saved,) * 4 for position in range(at, span.start)]
        found += span.places[max(at - span.start, 0) : positions.stop - span.start]
        saved, at = span.saved_positions, max(at, span.end)
    return found + [(position - saved,) * 4 for position in range(at, positions.stop)]
