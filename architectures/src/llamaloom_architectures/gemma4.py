"""Gemma 4's text side: an embedding for each layer, shared memory, and experts beside the MLP."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn

_Memories = dict[nn.Attention, nn.Tensor]


class Config(nn.MixtureConfig):
    """`head_size` and `rope_base` are those of the layers that have no window."""

    hf_windows = True
    hf_requires: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": ("vision",),
    }
    hf_ropes: ClassVar[tuple[str, ...]] = ("default", "proportional")

    window_head_size: int = nn.key("attention.key_length_swa", hf="head_dim", gt=0, le=4096)
    window_value_size: int = nn.key("attention.value_length_swa", hf="head_dim", gt=0)
    window_rope_size: int = nn.key("rope.dimension_count_swa", hf="head_dim", default=0, ge=0)
    window_base: float = nn.key("rope.freq_base_swa", default=10000.0, gt=1, le=1e30)
    sharing: int = nn.key("attention.shared_kv_layers", hf="num_kv_shared_layers", default=0, ge=0)
    """So many last layers attend to the memory of the latest earlier layer of their kind."""
    own_width: int = nn.key(
        "embedding_length_per_layer_input", hf="hidden_size_per_layer_input", default=0, ge=0
    )
    logit_cap: float = nn.key(
        "final_logit_softcapping", hf="final_logit_softcapping", default=0.0, ge=0
    )

    @model_validator(mode="after")
    def _check_windows(self) -> "Config":
        if self.window_value_size != self.window_head_size:
            raise ValueError("keys and values differ in size in the layers with a window")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given: dict[str, Any] = {"own_width": 0, "sharing": 0} | super().hf_settings(hf_config)
        full: dict[str, int] = next(iter((hf_config.get("per_layer_config") or {}).values()), {})
        heads = (
            hf_config.get("num_global_key_value_heads")
            if hf_config.get("attention_k_eq_v")
            else None
        )
        heads = heads or full.get("num_key_value_heads", given["kv_heads"])
        doubled = given["sharing"] if hf_config.get("use_double_wide_mlp") else 0
        return given | {
            "head_size": hf_config.get("global_head_dim")
            or full.get("head_dim", given["head_size"]),
            "kv_heads": [given["kv_heads"] if local else heads for local in given["windowed"]],
            "hidden_width": [
                given["hidden_width"] << (n >= given["layers"] - doubled)
                for n in range(given["layers"])
            ],
            "window_base": nn.hf_rope(hf_config, "sliding_attention")["rope_theta"],
            **({} if hf_config.get("enable_moe_block") else {"experts": 0, "experts_used": 0}),
        }


class Attention(nn.Module):
    """Where `attn_v` is absent, the keys serve as values."""

    flat = True

    def __init__(self, c: Config, rope: nn.Rope, shared: nn.Attention | None) -> None:
        size = c.window_head_size if c.own_window else c.head_size
        self.attn_q, self.attn_q_norm = nn.Linear(c.width, c.heads * size), c.norm(size)
        k, v = (nn.Linear(c.width, c.kv_heads * size) for _ in range(2))
        self.attn_qkv = nn.Stacked(self.attn_q, k, v)
        if shared:  # A fused matrix still has their rows.
            k.bias = v.bias = None
        else:
            self.attn_k, self.attn_k_norm, self.attn_v = k, c.norm(size), nn.optional(v)
        self.attention = shared or nn.Attention(
            c.heads, c.kv_heads, size, scale=1.0, causal=c.causal, window=c.own_window
        )
        self.attention.causal_in_images = not c.own_window
        self.attn_output = nn.Linear(c.heads * size, c.width)
        self._rope, self._epsilon = (rope,), c.epsilon

    def __call__(self, x: nn.Tensor, positions: nn.Tensor, memories: _Memories) -> nn.Tensor:
        [rope], attention = self._rope, self.attention
        own = [] if attention in memories else filter(None, (self.attn_k, self.attn_v))
        q, *kv = (one.split_heads(attention.head_size) for one in nn.project(x, self.attn_q, *own))
        q = rope(self.attn_q_norm(q), positions)
        if kv:
            k, v = rope(self.attn_k_norm(kv[0]), positions), nn.rms_norm(kv[-1], self._epsilon)
            memories[attention] = attention.remember(k, v)
        return self.attn_output(attention.attend(q, memories[attention]))


class Router(nn.Linear):
    def __init__(self, c: Config) -> None:
        super().__init__(c.width, c.experts)
        self.scale = nn.Weight(c.width)


class Sparse(nn.Mixture):
    def __init__(self, c: Config) -> None:
        super().__init__(c, "gelu_tanh")
        self.ffn_gate_inp: Router = Router(c)
        self.post_ffw_norm_1, self.pre_ffw_norm_2, self.post_ffw_norm_2 = (
            c.norm(),
            c.norm(),
            c.norm(),
        )
        self._epsilon = c.epsilon

    def beside(self, dense: nn.Tensor, x: nn.Tensor) -> nn.Tensor:
        router = self.ffn_gate_inp
        scores = router(nn.rms_norm(x, self._epsilon) * router.scale * router.inputs**-0.5)
        return self.post_ffw_norm_1(dense) + self.post_ffw_norm_2(
            self(self.pre_ffw_norm_2(x), scores)
        )


class Block(nn.Module):
    def __init__(self, c: Config, mixer: Attention) -> None:
        self.attn_norm, self.mixer, self.post_attention_norm = c.norm(), mixer, c.norm()
        self.ffn_norm, self.mlp = c.norm(), nn.GatedMLP(c, "gelu_tanh")
        self.sparse, self.post_ffw_norm = Sparse(c) if c.experts else None, c.norm()
        if c.own_width:
            self.inp_gate = nn.Linear(c.width, c.own_width)
            self.proj, self.post_norm = nn.Linear(c.own_width, c.width), c.norm()
        self.layer_output_scale = nn.optional(nn.Scale(1))

    def __call__(
        self, x: nn.Tensor, positions: nn.Tensor, own: nn.Tensor | None, memories: _Memories
    ) -> nn.Tensor:
        x = x + self.post_attention_norm(self.mixer(self.attn_norm(x), positions, memories))
        dense = self.mlp(self.ffn_norm(x))
        x = x + self.post_ffw_norm(self.sparse.beside(dense, x) if self.sparse else dense)
        if own:
            x = x + self.post_norm(self.proj(nn.gated(self.inp_gate(x), own, "gelu_tanh")))
        return self.layer_output_scale(x) if self.layer_output_scale else x


class Model(nn.Decoder):
    config_type = Config
    hf_classes: ClassVar[tuple[str, ...]] = (
        *("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
        *("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    )
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        **nn.by_layer(
            "model.layers.{}.",
            ffn_norm="pre_feedforward_layernorm",
            post_ffw_norm_1="post_feedforward_layernorm_1",
            pre_ffw_norm_2="pre_feedforward_layernorm_2",
            post_ffw_norm_2="post_feedforward_layernorm_2",
            ffn_gate_inp="router.proj",
            ffn_gate_inp__scale="router.scale",
            ffn_gate_up_exps__weight="experts.gate_up_proj",
            ffn_down_exps__weight="experts.down_proj",
            ffn_down_exps__scale="router.per_expert_scale",
            inp_gate="per_layer_input_gate",
            proj="per_layer_projection",
            post_norm="post_per_layer_input_norm",
            layer_output_scale__weight="layer_scalar",
        ),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        sharing = range(c.layers - c.sharing, c.layers)
        self.spare = tuple(f"blk.{n}.attn_{part}" for n in sharing for part in "kv")

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = nn.PlainRope(
            c, base=c.window_base, size=c.window_rope_size or c.window_head_size
        )
        self._latest: dict[int, nn.Attention] = {}
        if c.own_width:
            self.image_entry = nn.ImageEntry()
            self.per_layer_token_embd = nn.LargeEmbedding(c.vocab_size, c.layers * c.own_width)
            self.per_layer_model_proj = nn.Linear(c.width, c.layers * c.own_width)
            self.per_layer_proj_norm = c.norm(c.own_width)

    def block(self, c: Config) -> Block:
        return Block(c, self.mixer(c))

    def mixer(self, c: Config) -> Attention:
        shared = self._latest[c.own_window] if c.layer >= c.layers - c.sharing else None
        mixer = Attention(c, self.window_rope if c.own_window else self.rope_freqs, shared)
        self._latest[c.own_window] = mixer.attention
        return mixer

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        (x, own), memories = self.inputs(batch), _Memories()
        for block, part in zip(self.blk, own, strict=False):
            x = block(x, batch.positions, part, memories)
        return nn.soft_cap(self.logits(x), self.config.logit_cap)

    def inputs(self, batch: nn.Inputs) -> tuple[nn.Tensor, tuple[nn.Tensor | None, ...]]:
        """The first block's input, and each layer's own."""
        c = self.config
        x = self.token_embd(batch.tokens) * math.sqrt(c.width)
        own: tuple[nn.Tensor | None, ...] = (None,) * c.layers
        if size := c.own_width:
            x = self.image_entry(x)
            made = (self.per_layer_model_proj(x) * c.width**-0.5).split_heads(size)
            stored = self.per_layer_token_embd(batch.tokens) * math.sqrt(size)
            both = (self.per_layer_proj_norm(made).join_heads() + stored) * math.sqrt(0.5)
            own = both.split(*[size] * c.layers)
        return x, own

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored)
        found = re.match(r"model\.layers\.(\d+)\.self_attn\.([kv])_", name or "")
        return None if found and f"blk.{found[1]}.attn_{found[2]}" in self.spare else name
