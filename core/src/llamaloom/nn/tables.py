"""Tables that tokens look up: those that stay on disk, hashed n-grams, and a token's experts."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .functions import relu, token_ids
from .functions import sum as sum_along
from .history import Delay
from .layers import Embedding
from .module import Module
from .tensor import Operation, Tensor, Weight, ggml, operation, require
from .vision import constant

Numbers = NDArray[np.int64]

# The runtime lowers these, because the host computes the hashes.
remembered_tokens = Operation("remembered_tokens", lambda tokens, layer: (tokens, 1))
"""Each token's id plus 1, so that the zeros of a new state stand for no token."""
ngram_rows = Operation("ngram_rows", lambda x, layer: (x.shape[0], layer.width))


class LargeEmbedding(Embedding):
    """An embedding table that stays on disk if the file is mapped. Only its used rows are read."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.weight.on_disk = True


class NGramEmbedding(Module):
    """A table on disk, of which a token takes `heads` rows by the hashes of its last `size` tokens.

    `hashes` gives (tokens, heads) rows from (tokens, size) ids: the token's own, and then those
    before it, with -1 before the sequence's start. An image's tokens count as `image_token`.
    """

    def __init__(
        self,
        rows: int,
        head_size: int,
        *,
        heads: int,
        size: int,
        image_token: int,
        hashes: Callable[[Numbers], Numbers],
    ) -> None:
        self.weight, self.earlier = Weight(rows, head_size), Delay(1, size - 1)
        self.weight.on_disk = True
        self.scale: Weight | None = Weight(1, optional=True)
        self.heads, self.size, self.width = heads, size, heads * head_size
        self.image_token, self.hashes = image_token, hashes

    def __call__(self, tokens: Tensor) -> Tensor:
        """The rows side by side, as (tokens, heads * head_size)."""
        require(tokens.op is token_ids, "an embedding of n-grams, which takes the tokens,", tokens)
        rows = ngram_rows(self.earlier(remembered_tokens(tokens.shape[0], self)), self)
        return rows * self.scale if self.scale else rows


class ExpertTable(Embedding):
    """Routing by token id: the `used` experts of each token in the vocabulary."""

    def __init__(self, vocab_size: int, experts: int, used: int) -> None:
        super().__init__(vocab_size, used, exact=True)
        self.weight.integers, self._experts = True, experts

    def __call__(self, numbers: Tensor) -> Tensor:
        """(tokens, experts): how often the token's row names each expert. `choose` takes this."""
        every = constant(np.arange(self._experts)[:, None])
        return sum_along(relu(1 - _magnitude(super().__call__(numbers)[:, None] - every)))


@operation(row_wise=True)
def _magnitude(x: Tensor) -> Tensor:
    return ggml("abs", x)
