"""Attention over a sequence's KV cache."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .module import Module
from .tensor import Operation, Tensor, Weight, require

# The attention backend lowers these, because it owns the KV cache's layout.
write_cache = Operation("remember", stores=True)
read_cache = Operation("recall", lambda layer, tokens: (tokens, layer.kv_heads, layer.head_size))
attend = Operation("attend", lambda q, _, layer, *rest: (q.shape[0], q.shape[1] * layer.value_size))


class Sinks(Module):
    """Attention sinks: for each head, a score that joins the softmax but has no value."""

    def __init__(self, heads: int) -> None:
        self.weight = Weight(heads)


class RelativeBias(Module):
    """T5's relative position bias: a score for each head and each bucket of distances."""

    def __init__(self, buckets: int, heads: int, *, farthest: int, both_ways: bool) -> None:
        self.weight = Weight(buckets, heads, exact=True)
        self._farthest, self._both_ways = farthest, both_ways

    def buckets(self, ahead: NDArray[np.int32]) -> NDArray[np.int32]:
        """The bucket for each distance that a key is ahead of its query."""
        count = self.weight.shape[0] // (2 if self._both_ways else 1)
        exact, distances = count // 2, np.arange(self._farthest + 1, dtype=np.float32)
        growth = np.log(distances.clip(exact) / exact) / np.float32(np.log(self._farthest / exact))
        table = np.where(distances < exact, distances, exact + growth * (count - exact))
        found = table.astype(np.int32).clip(max=count - 1)[np.abs(ahead).clip(max=self._farthest)]
        return np.asarray(np.where(self._both_ways & (ahead > 0), found + count, found), np.int32)


class Attention(Module):
    """Scaled dot-product attention. Each instance has its own KV cache.

    A token sees those up to itself if `causal`, and otherwise the rest of its batch too. `window`
    is a sliding window: it sees those less than that far away. A `soft_cap` makes a score cap *
    tanh(score / cap). `alibi` is ALiBi's largest exponent, usually 8. In an encoder-decoder, `sees`
    says which text. If it is `chunked`, a causal window does not slide: the text is cut into chunks
    of that length, and a token sees only its own.

    In `latent` attention (MLA), a head's value is the first `value_size` numbers of its key. The
    layer is then given no values, and its KV cache holds only keys.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        value_size: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int = 0,
        chunked: bool = False,
        soft_cap: float = 0.0,
        alibi: float = 0.0,
        bias: RelativeBias | None = None,
        sees: Literal["source", "target"] | None = None,
        latent: bool = False,
    ) -> None:
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.value_size = value_size or head_size
        self.scale = scale or head_size**-0.5
        self.causal, self.window, self.soft_cap = causal, window, soft_cap
        self.alibi, self.sees, self.latent = alibi, sees, latent
        self.chunked = chunked and window > 0
        self.causal_in_images = False
        """Whether it stays causal within an image whose encoder is `bidirectional`."""
        self.fp8_scales = (1.0, 1.0)
        """What an F8_E4M3 KV cache divides keys and values by. The loader sets it."""
        self._bias = (bias,)  # Layers share it, and a tuple is no part of the tree of modules.

    @property
    def bias(self) -> RelativeBias | None:
        return self._bias[0]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor | None = None, *, sinks: Sinks | None = None
    ) -> Tensor:
        """Attend from q, k and v of (tokens, heads, size), giving (tokens, heads * value_size)."""
        return self.attend(q, self.remember(k, v), sinks=sinks)

    def remember(self, k: Tensor, v: Tensor | None = None) -> Tensor:
        """Add keys and values to the KV cache. Several layers may `attend` to the result."""
        shape = k.shape[0], self.kv_heads
        if v is None:
            require(self.latent, "attention that is not latent, and is given no values,", k)
            fits = k.shape == (*shape, self.head_size) and self.value_size <= self.head_size
            require(fits, f"a latent KV cache of {self.kv_heads} heads", k)
            return write_cache(k, k, self)
        require(not self.latent, "latent attention that is given values,", k, v)
        fits = (k.shape, v.shape) == ((*shape, self.head_size), (*shape, self.value_size))
        require(fits, f"a KV cache of {self.kv_heads} heads", k, v)
        return write_cache(k, v, self)

    def attend(self, q: Tensor, memory: Tensor | None, *, sinks: Sinks | None = None) -> Tensor:
        """Attend to what `remember` gave, or with None to what the model's `encode` cached."""
        memory = memory or read_cache(self, q.shape[0])
        fits = (
            q.shape == (memory.shape[0], self.heads, self.head_size)
            and self in memory.arguments
            and self.heads % self.kv_heads == 0
            and (sinks is None or sinks.weight.shape == (self.heads,))
            and (self.bias is None or self.bias.weight.shape[1] == self.heads)
        )
        require(fits, f"attention with {self.heads} and {self.kv_heads} heads", q, memory)
        require(self.causal or not self.chunked, "chunked attention that is not causal", q)
        require(0 <= self.window < 1 << 31, f"a window of {self.window}", q)
        return attend(q, memory, self, sinks)
