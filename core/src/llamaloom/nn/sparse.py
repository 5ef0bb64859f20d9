"""Sparse attention: an indexer selects blocks of tokens, and attention reads only those.

Block b of a sequence is its tokens from b * block on. All of these layers are causal. An indexer is
an `Attention` in that it has a KV cache, of one key for each token.
"""

from .attention import Attention, Sinks, attend
from .functions import join
from .tensor import Operation, Tensor, require

select_blocks = Operation(
    "select_blocks",
    lambda q, _, layer, *weights: (q.shape[0], layer.selections, layer.kept),
    integers=True,
)


class Indexer(Attention):
    """DeepSeek's lightning indexer. For each token it selects the `top` blocks by this score:

        sum over the heads of weight * relu(q . key)

    A block of several tokens has the key that was given with its last. Only complete blocks
    compete, and the unfinished one is selected besides.
    """

    def __init__(self, heads: int, size: int, *, top: int, block: int = 1) -> None:
        super().__init__(heads, 1, size, latent=True)
        self.top, self.block = top, block
        self.pooled = block > 1
        """Whether a block has one key, and the newest block is that of the next token."""
        self.local = 1 if self.pooled else 0
        """So many of the newest blocks are selected whatever their scores."""
        self.kept, self.selections = top + self.local, 1
        """The blocks in a selection, and the selections that a token has."""

    def __call__(self, q: Tensor, k: Tensor, weights: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """A selection, from q of (tokens, heads, size), k of (tokens, 1, size) and their weights.

        `weights` is (tokens, heads), and 1 by default. Any later layer may attend `among` it.
        """
        given = [weights] if weights else []
        fits = q.shape == (k.shape[0], self.heads, self.head_size)
        fits = fits and all(one.shape == q.shape[:2] for one in given)
        require(fits, f"an indexer of {self.heads} heads", q, k, *given)
        sizes = f"the top {self.top} blocks of {self.block}, {self.local} of them local,"
        require(self.top > 0 < self.block and 0 <= self.local <= self.top, sizes, q)
        return select_blocks(q, self.remember(k), self, *given)


class BlockIndexer(Indexer):
    """MiniMax's indexer. A block's score is the largest q . k of its tokens so far.

    Each head selects `top` blocks for one KV head, and the `local` newest are among them.
    """

    def __init__(self, heads: int, size: int, *, top: int, block: int, local: int = 0) -> None:
        super().__init__(heads, size, top=top, block=block)
        self.pooled, self.local, self.kept, self.selections = False, local, top, heads

    def __call__(self, q: Tensor, k: Tensor) -> Tensor:  # type: ignore[override]
        return super().__call__(q, k)


class SparseAttention(Attention):
    """Attention in which a token sees only the tokens of its selected blocks, up to itself."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        value_size: int | None = None,
        scale: float | None = None,
        latent: bool = False,
    ) -> None:
        super().__init__(
            heads, kv_heads, head_size, value_size=value_size, scale=scale, latent=latent
        )

    def __call__(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None = None,
        *,
        among: Tensor,
        sinks: Sinks | None = None,
    ) -> Tensor:
        """As `Attention`, `among` what an indexer gave."""
        return self.attend(q, self.remember(k, v), among=among, sinks=sinks)

    def attend(
        self,
        q: Tensor,
        memory: Tensor | None,
        *,
        among: Tensor | None = None,
        sinks: Sinks | None = None,
    ) -> Tensor:
        dense = super().attend(q, memory, sinks=sinks)
        if among is None or among.op is not select_blocks:
            require(False, "sparse attention without an indexer's selection", q)
            return dense
        fits = among.shape[1] == 1 or (among.shape[1] == self.kv_heads and not sinks)
        require(fits, "selections that are neither one nor, with no sinks, each KV head's,", among)
        return attend(*dense.arguments, among)


class CompressedAttention(SparseAttention):
    """DeepSeek V4's attention: one softmax over the `recent` last tokens and the complete blocks.

    A block is one compressed key, which is given with its last token. Values are the keys. The KV
    cache has a token's own key and the compressed one as its two heads.
    """

    def __init__(
        self, heads: int, size: int, *, recent: int, block: int, scale: float | None = None
    ) -> None:
        super().__init__(heads, 2, size, scale=scale, latent=True)
        self.recent, self.block = recent, block

    def __call__(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        compressed: Tensor,
        *,
        among: Tensor | None = None,
        sinks: Sinks | None = None,
    ) -> Tensor:
        """Both keys are (tokens, 1, size). With `among`, only the selected blocks are seen."""
        fits = 0 < self.recent < 1 << 30 and self.block > 1
        require(fits, f"{self.recent} recent tokens and blocks of {self.block}", q)
        memory = self.remember(join(k, compressed).split_heads(self.head_size))
        if among is None:
            return Attention.attend(self, q, memory, sinks=sinks)
        result = self.attend(q, memory, among=among, sinks=sinks)
        fits = among.subject.pooled and among.subject.block == self.block
        require(fits, f"a selection of other than blocks of {self.block} with one key", among)
        return result
