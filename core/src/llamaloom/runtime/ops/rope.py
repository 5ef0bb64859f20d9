"""Lowers rotary position embedding (RoPE and M-RoPE) to ggml's operations."""

import functools
import math
from array import array

import numpy as np

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import I32
from ...memory import PreparedBatch
from ..graph.builder import GraphBuilder

_INTERLEAVED, _HALVES = 0, 2
_STILL = 1e30  # A frequency divisor that leaves a pair unrotated.


def rotate(
    g: GraphBuilder, rope: nn.Rope, x: Handle, positions: Handle, *, interleaved: bool
) -> Handle:
    """Apply RoPE. M-RoPE is one rotation for each axis, which leaves the others' pairs alone."""

    def turn(x: Handle, positions: Handle, divisors: Handle, magnitude: float) -> Handle:
        return g.op(
            "rope_ext",
            x,
            positions,
            divisors,
            rope.size,
            _INTERLEAVED if interleaved else _HALVES,
            rope.trained_context,
            rope.base,
            1 / rope.stretch,
            rope.yarn_mix,
            magnitude,
            *rope.yarn_betas,
        )

    divisors = rope.divisors(g.context_length)
    if isinstance(divisors, np.ndarray):
        table = g.constant(f"divisors {id(rope)}", divisors)
    else:
        table = divisors and g.stored(divisors)
    if not g.spatial or rope.axes is None:
        return turn(x, positions, table, rope.magnitude)

    neutral = 1 / (1 + 0.1 * math.log(rope.stretch)) if rope.yarn_mix else 1  # ggml adds YaRN's.
    for axis in range(rope.axes.max() + 1):
        own = g.constant(f"axis {axis} of {id(rope)}", np.where(rope.axes == axis, 1, _STILL))
        along = functools.partial(_along, axis)
        places = g.step_input(f"axis {axis}", I32, (positions.ne[0],), along)
        own = g.op("mul", own, table) if table else own
        x = turn(x, places, own, neutral if axis else rope.magnitude)
    return x


def _along(axis: int, step: PreparedBatch) -> "array[int]":
    return array("i", [place[axis] for place in step.places]) if step.places else step.positions
