"""Changes the logits of a few tokens, wherever they are among the candidates."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llamaloom.hookspecs import Candidates

_LARGEST = float(np.finfo(np.float32).max)
Tokens = NDArray[np.intp]
Values = NDArray[np.float64]


def adjust(
    candidates: Candidates, tokens: Tokens, change: Callable[[Values, Tokens], Values]
) -> Candidates:
    """`change` gets the logits of those tokens that are still possible, and their indices."""
    if candidates.ranked:
        candidates = candidates.take(candidates.ids.argsort(), ranked=False)
    places = candidates.ids.searchsorted(tokens).clip(max=len(candidates.ids) - 1)
    alive = ((candidates.ids[places] == tokens) & (candidates.logits[places] > -np.inf)).nonzero()[
        0
    ]
    logits, places = candidates.logits.copy(), places[alive]
    with np.errstate(over="ignore"):
        logits[places] = change(logits[places].astype(np.float64), alive).clip(-_LARGEST, _LARGEST)
    return Candidates(candidates.ids, logits)


def forbid(candidates: Candidates, tokens: Tokens) -> Candidates:
    if candidates.ranked:
        return candidates.take((~np.isin(candidates.ids, tokens)).nonzero()[0], ranked=True)
    places = candidates.ids.searchsorted(tokens).clip(max=len(candidates.ids) - 1)
    logits = candidates.logits.copy()
    logits[places[candidates.ids[places] == tokens]] = -np.inf
    if logits.item(logits.argmax()) == -np.inf:
        return candidates.take(slice(0), ranked=False)
    return Candidates(candidates.ids, logits)
