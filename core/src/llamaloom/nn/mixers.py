"""Self-attention and MLPs, with their weights under GGUF's names."""

from collections.abc import Callable
from typing import Any

from .attention import Attention, Sinks
from .config import DecoderConfig
from .functions import Gating, gated, sigmoid
from .layers import Linear, Stacked, gated_mlp, project
from .module import Module
from .rope import Rope
from .tensor import Tensor


class SelfAttention(Module):
    """Self-attention with its projections. `normed` adds QK-norm. `options` go to `Attention`."""

    flat = True
    attn_q_norm: Callable[[Tensor], Tensor] | None = None
    attn_k_norm: Callable[[Tensor], Tensor] | None = None
    attn_sinks: Sinks | None = None

    def __init__(
        self, c: DecoderConfig, rope: Rope | None, *, normed: bool = False, **options: Any
    ) -> None:
        self.attn_q = self.queries(c)
        self.attn_k = Linear(c.width, c.kv_heads * c.head_size)
        self.attn_v = Linear(c.width, c.kv_heads * c.value_size)
        self.attn_qkv = Stacked(self.attn_q, self.attn_k, self.attn_v)
        if normed:
            self.attn_q_norm, self.attn_k_norm = c.norm(c.head_size), c.norm(c.head_size)
        options = {"value_size": c.value_size, "window": c.own_window, "causal": c.causal} | options
        self.attention = Attention(c.heads, c.kv_heads, c.head_size, **options)
        self.attn_output = Linear(c.heads * c.value_size, c.width)
        self._rope = (rope,)  # The model owns it, and a tuple is no part of the tree of modules.

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = project(x, self.attn_q, self.attn_k, self.attn_v)
        return self.attn_output(self.mix(q, k, v, positions))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        """From the projected q, k and v to the input of the output projection."""
        q, k = (one.split_heads(self.attention.head_size) for one in (q, k))
        q, k = self.rotate(*self.normalize(q, k), positions)
        return self.attention(q, k, v.split_heads(self.attention.value_size), sinks=self.attn_sinks)

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.attn_q_norm(q) if self.attn_q_norm else q,
            self.attn_k_norm(k) if self.attn_k_norm else k,
        )

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        [rope] = self._rope
        return (rope(q, positions), rope(k, positions)) if rope else (q, k)

    def queries(self, c: DecoderConfig) -> Linear:
        return Linear(c.width, c.heads * c.head_size)


class GatedAttention(SelfAttention):
    """Self-attention whose result is multiplied by activation(attn_gate(x)) before its projection.

    The gate has a number for each value, or with `by_head` for each head.
    """

    def __init__(
        self,
        c: DecoderConfig,
        rope: Rope | None,
        *,
        by_head: bool = False,
        activation: Callable[[Tensor], Tensor] = sigmoid,
        **options: Any,
    ) -> None:
        super().__init__(c, rope, **options)
        self.attn_gate = Linear(c.width, c.heads if by_head else self.attn_output.inputs)
        self._by_head, self._activation = by_head, activation

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = project(x, self.attn_q, self.attn_k, self.attn_v)
        mixed, gate = self.mix(q, k, v, positions), self._activation(self.attn_gate(x))
        if not self._by_head:
            return self.attn_output(mixed * gate)
        heads = mixed.split_heads(self.attention.value_size) * gate.split_heads(1)
        return self.attn_output(heads.join_heads())


class MLP(Module):
    """A two-layer MLP: down(activation(up(x)))."""

    flat = True

    def __init__(self, c: DecoderConfig, activation: Callable[[Tensor], Tensor]) -> None:
        self.ffn_up = Linear(c.width, c.hidden_width)
        self.ffn_down = Linear(c.hidden_width, c.width)
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.ffn_down(self._activation(self.ffn_up(x)))


class GatedMLP(Module):
    """A gated MLP, such as SwiGLU: down(activation(gate(x)) * up(x))."""

    flat = True

    def __init__(self, c: DecoderConfig, activation: Gating = "silu") -> None:
        self.ffn_gate = Linear(c.width, c.hidden_width)
        self.ffn_up = Linear(c.width, c.hidden_width)
        self.ffn_down = Linear(c.hidden_width, c.width)
        self._activation: Gating = activation

    def __call__(self, x: Tensor) -> Tensor:
        return gated_mlp(x, self.ffn_gate, self.ffn_up, self.ffn_down, self._activation)


class FusedMLP(Module):
    """A gated MLP whose `ffn_up` holds the gate and then the up projection."""

    flat = True

    def __init__(self, c: DecoderConfig, activation: Gating = "silu") -> None:
        self.ffn_up = Linear(c.width, 2 * c.hidden_width)
        self.ffn_down = Linear(c.hidden_width, c.width)
        self._activation: Gating = activation

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.ffn_up(x).split(self.ffn_down.inputs, self.ffn_down.inputs)
        return self.ffn_down(gated(gate, up, self._activation))
