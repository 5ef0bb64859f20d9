"""LFM3: LFM2's short convolutions, among gated attention with and without a sliding window."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from llamaloom import nn

from . import lfm2


class Config(nn.WindowRopeConfig):
    hf_requires: ClassVar = {"use_attention_gate": (True,)}
    hf_ropes: ClassVar = ("proportional",)

    epsilon: float = nn.key("attention.layer_norm_rms_epsilon", hf="norm_eps", ge=0, le=1)
    taps: int = nn.key("shortconv.l_cache", hf="conv_L_cache", gt=1, le=256)
    causal: Literal[True] = nn.key("attention.causal", hf="is_causal", default=True)
    sandwich: bool = nn.key("sandwich", hf="use_sandwich_norm", default=True, exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        heads = [0 if kind == "conv" else given["kv_heads"] for kind in hf_config["layer_types"]]
        return given | {"kv_heads": heads}

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return {"sandwich": "blk.0.post_ffw_norm.weight" in shapes}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration")
    hf_names: ClassVar = {
        **lfm2.Model.hf_names,
        **nn.by_layer(
            "model.layers.{}.",
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_gate=("self_attn.gate_proj", "self_attn.g_proj"),
            attn_output="self_attn.o_proj",
            post_attention_norm="post_operator_norm",
            post_ffw_norm="post_ffn_norm",
        ),
        "output_norm": "model.embedding_norm",
    }

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = c.window_rope()

    def block(self, c: Any) -> nn.SandwichBlock | nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        mixer = (
            nn.GatedAttention(c, rope, by_head=True, normed=True) if c.kv_heads else lfm2.Mixer(c)
        )
        return (nn.SandwichBlock if c.sandwich else nn.Block)(c, mixer, nn.GatedMLP(c))
