"""The spans of tokens that images take in a sequence, and their M-RoPE positions."""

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
    rows: int
    columns: int
    digest: int
    """A hash of the encoder, the image and the tile."""
    pad_token: int
    """The token of the vocabulary that stands in for each of its tokens."""
    bidirectional: bool
    """Whether its tokens all attend to each other, so that it must run in one step."""
    spatial: bool
    embed: Callable[[Hashable], NDArray[np.float32]]
    """Gives its embeddings, cached for a cache salt. Only the engine loop may call it."""

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def tokens(self) -> list[int]:
        """Numbers beyond any vocabulary. With these, every cache tells images apart by itself."""
        first = (self.digest | FIRST_IMAGE_TOKEN) << 20
        return list(range(first, first + self.rows * self.columns))


def has_image_tokens(tokens: Sequence[int]) -> bool:
    return max(tokens, default=0) >= FIRST_IMAGE_TOKEN


def with_image_tokens(tokens: Sequence[int], image_spans: Sequence[ImageSpan]) -> list[int]:
    """A prompt's tokens, with each image's own in place of its pad tokens."""
    own = list(tokens)
    for span in image_spans:
        own[span.start : span.end] = span.tokens
    return own


def mrope_positions(
    image_spans: Sequence[ImageSpan], positions: range
) -> list[tuple[int, int, int]]:
    """The time, row and column of M-RoPE. An image takes up as much as its longer side."""
    found: list[tuple[int, int, int]] = []
    saved, at = 0, positions.start
    for span in image_spans:
        if not span.spatial or span.start >= positions.stop:
            break
        found += [(position - saved,) * 3 for position in range(at, span.start)]
        base = span.start - saved
        for position in range(max(at, span.start), min(span.end, positions.stop)):
            row, column = divmod(position - span.start, span.columns)
            found.append((base, base + row, base + column))
        saved += span.rows * span.columns - max(span.rows, span.columns)
        at = max(at, span.end)
    return found + [(position - saved,) * 3 for position in range(at, positions.stop)]
