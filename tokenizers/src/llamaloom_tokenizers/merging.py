"""The merge loop that BPE and SentencePiece share."""

import heapq
import itertools
from collections.abc import Mapping

import numpy as np

from .compiled import Table
from .packing import pack

_NEVER = 1 << 29


def merge(word: str, ranks: Mapping[str, int], joint: str = "") -> list[str]:
    """Start from characters, and join neighbours until no pair has a rank.

    A pair's key has `joint` between its halves. The lowest rank joins first, and of equals the
    leftmost.
    """
    # A symbol is stored at the index of its first character, so its right neighbour is one
    # length further on. A symbol that was joined to its left neighbour is left empty. `orders`
    # has each symbol's rank with its right neighbour. The queue holds rank and index in one int.
    rank, symbols, size = ranks.get, list(word), len(word)
    orders = [rank(joint.join(pair), _NEVER) for pair in itertools.pairwise(word)]
    before = list(range(-1, size))
    queue = [order * size + left for left, order in enumerate(orders) if order != _NEVER]
    orders.append(_NEVER)
    heapq.heapify(queue)
    while queue:
        order, left = divmod(heapq.heappop(queue), size)
        if orders[left] != order:
            continue  # One of the two has grown since the pair was queued.
        right = left + len(symbols[left])
        end = right + len(symbols[right])
        joined = symbols[left] = word[left:end]
        symbols[right] = ""
        orders[left] = orders[right] = _NEVER
        before[end] = left
        if left:
            start = before[left]
            order = orders[start] = rank(f"{symbols[start]}{joint}{joined}", _NEVER)
            if order != _NEVER:
                heapq.heappush(queue, order * size + start)
        if end < size:
            order = orders[left] = rank(f"{joined}{joint}{symbols[end]}", _NEVER)
            if order != _NEVER:
                heapq.heappush(queue, order * size + left)
    return list(filter(None, symbols))


def merge_ranks(merges: list[str]) -> dict[str, int]:
    # Backwards, so that a merge that is listed twice keeps its first rank.
    return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))


def compiled_ranks(merges: list[str]) -> Table:
    return Table(pack(merges[::-1]), np.arange(len(merges))[::-1])
