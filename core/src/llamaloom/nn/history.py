"""Recurrent layers that only remember a sequence's last few tokens."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .functions import by_position, join, softmax
from .functions import sum as sum_along
from .module import Module
from .recurrent import Recurrent, concatenate
from .rope import Rope
from .tensor import Tensor, Weight, ggml, require
from .vision import constant

_NEVER = -1e30
_OfPositions = Callable[[NDArray[np.int32]], NDArray[np.floating]]


class Delay(Recurrent):
    """Gives each token the input from `lag` tokens before it, or zeros if there was none."""

    def __init__(self, width: int, lag: int) -> None:
        self.state_shape = lag, width

    def __call__(self, x: Tensor) -> Tensor:
        require(x.shape[1:] == self.state_shape[1:], f"a delay of {self.state_shape}", x)
        return self.recur(x.shape, x)

    def advance(self, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        series, tokens = concatenate([state, x], axis=1), x.shape[1]
        return series[:, :tokens], series[:, tokens:]


class LaggedRope(Module):
    """RoPE at the position of the token `lag` before, such as the first of a pooled block.

    It remembers that token's angles, since with M-RoPE they do not follow from this token's.
    """

    def __init__(self, rope: Rope, lag: int) -> None:
        self.delay, self._rope = Delay(rope.size, lag), (rope,)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        [rope] = self._rope
        size, half = rope.size, rope.size // 2
        firsts, seconds = (
            np.s_[0:size:2, 1:size:2] if rope.interleaved else np.s_[0:half, half:size]
        )
        units = np.zeros(size)
        units[firsts] = 1  # Turning the pair (1, 0) gives the cosine and the sine.
        angles = rope(x[:, :1, :size] * 0 + constant(units), positions)
        angles = self.delay(angles.join_heads())[:, None]
        (a, b), (cos, sin) = ((one[..., firsts], one[..., seconds]) for one in (x, angles))
        a, b = a * cos - b * sin, a * sin + b * cos
        turned = join(a[..., None], b[..., None]) if rope.interleaved else join(a, b)
        turned = turned.reshape(*x.shape[:2], size)
        return join(turned, x[..., size:]) if size < x.shape[2] else turned


class BlockPooling(Recurrent):
    """Pools each `block` tokens of a sequence into one row, as for a compressed KV cache.

    A block's last token gets the row, and the others get zeros. With `overlap`, the inputs are
    twice as wide: a row pools their first half over the block before, and their second half over
    its own.
    """

    def __init__(self, width: int, block: int, *, overlap: bool = False) -> None:
        self.width, self.block, self._parts = width, block, 2 if overlap else 1
        self.state_shape = self._parts * block - 1, 2 * self._parts * width

    def __call__(
        self, x: Tensor, positions: Tensor, scores: Tensor | None = None, bias: Weight | None = None
    ) -> Tensor:
        """Each column's mean, or its sum by the softmax of `scores`, which are shaped like `x`.

        `bias` has a row for each place in a block, which is added to the scores.
        """
        columns, scores = self._parts * self.width, scores or x * 0
        fits = x.shape == scores.shape == (x.shape[0], columns)
        fits = fits and (bias is None or bias.shape == (self.block, columns))
        require(fits, f"a pooling of blocks of {self.block}", x, scores)
        places = [by_position(positions, one)[:, 0] for one in _places(self.block)]
        shape = x.shape[0], self.width
        return self.recur(shape, join(x, scores), *places, *([bias] if bias else []))

    def advance(
        self, state: Tensor, both: Tensor, place: Tensor, first: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Pools only the blocks that may end among these tokens."""
        (sequences, tokens, _), size, width = both.shape, self.block, self.width
        series, blocks = concatenate([state, both], axis=1), np.arange(-(-tokens // size))
        rows = (blocks[:, None] + 1) * size - 1 + np.arange(self._parts * size)
        windows = ggml("get_rows", series, constant(rows.reshape(-1)) - place[:, 0])
        windows = windows.reshape(sequences, self._parts * len(blocks), size, -1)
        x, scores = windows.split(*[self._parts * width] * 2)
        scores = scores + bias if bias else scores
        if self._parts == 2:
            absent = first[:, :1, None] * constant(np.where(blocks, 0, _NEVER)[:, None, None])
            x = concatenate([x[:, ::2, :, :width], x[:, 1::2, :, width:]], axis=2)
            before = scores[:, ::2, :, :width] + absent
            scores = concatenate([before, scores[:, 1::2, :, width:]], axis=2)
        pooled = sum_along(softmax(scores.mT) * x.mT)
        own = ggml("get_rows", pooled, (place[:, 0] + constant(np.arange(tokens) + 0.5)) / size)
        return own * ggml("step", place - (size - 1.5)), series[:, tokens:]


@functools.cache
def _places(block: int) -> tuple[_OfPositions, _OfPositions]:
    """A token's place in its block, and whether that is the first block. All layers share them."""
    return (lambda n: (n % block).astype(np.float32)), (lambda n: (n < block).astype(np.float32))
