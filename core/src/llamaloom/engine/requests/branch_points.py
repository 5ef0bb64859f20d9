"""Where a recurrent or sliding-window model keeps checkpoints within a chat's prompt."""

from collections.abc import Container, Sequence

from ...memory import PAGE_SIZE
from ..decoding.replies import Outline

INTERVAL, CALL_INTERVAL = 1024, 64
"""The tokens between fallback checkpoints. Tool calls often come back changed, so get more."""
_MAX_GENERATION_PROMPT = 16


def branch_points(tokens: Sequence[int], outline: Outline, ends: Container[int]) -> frozenset[int]:
    """The outline's, and the end of the messages.

    What follows that opens the reply, and templates often write it otherwise in later turns.
    """
    start = max(0, len(tokens) - _MAX_GENERATION_PROMPT)
    end = max((at + 1 for at in range(start, len(tokens)) if tokens[at] in ends), default=start)
    return frozenset({end, *(point for point in outline.branch_points() if point >= PAGE_SIZE)})


def fallback_points(tokens: Sequence[int], outline: Outline) -> frozenset[int]:
    """The outline's, and one at every interval."""
    points = (point for point in outline.fallback_points() if point >= PAGE_SIZE)
    return frozenset({*points, *range(INTERVAL, len(tokens), INTERVAL)})
