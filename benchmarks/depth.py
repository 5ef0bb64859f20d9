"""The cases that time long contexts, where attention is most of the work."""

from collections.abc import Iterable

from .models import RANDOM_DEEP
from .speed import Case

USUAL = (8192, 32768)


def cases(depths: Iterable[int]) -> list[Case]:
    """Quantized caches are timed at the first depth only: llama.cpp is slow to fill them."""
    plain = [Case(RANDOM_DEEP, depth) for depth in depths]
    return [*plain, Case(RANDOM_DEEP, plain[0].depth, cache="q8_0")]
