"""The merge loop that BPE and SentencePiece share."""

import heapq
from collections.abc import Callable


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Start from characters, and join neighbours until no pair has a rank.

    The lowest rank joins first, and of equals the leftmost.
    """
    # A symbol is stored at the index of its first character, so its right neighbour is one
    # length further on. A symbol that was joined to its left neighbour is left empty.
    symbols = list(word)
    size = len(symbols)
    before = list(range(-1, size))
    queue = [
        (order, left, left + 2)
        for left, order in enumerate(map(rank, word, word[1:]))
        if order is not None
    ]
    heapq.heapify(queue)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if right == left or right >= end or right + len(symbols[right]) != end:
            continue  # One of the two has grown since the pair was queued.
        joined = symbols[left] = word[left:end]
        symbols[right] = ""
        before[end] = left
        if left and (order := rank(symbols[before[left]], joined)) is not None:
            heapq.heappush(queue, (order, before[left], end))
        if end < size and (order := rank(joined, symbols[end])) is not None:
            heapq.heappush(queue, (order, left, end + len(symbols[end])))
    return list(filter(None, symbols))
