"""Granite 4 H: Mamba-2 in most layers, and in some sizes experts."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import granite, mamba2


class Config(granite.Config, mamba2.HybridConfig):
    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        if not given.get("experts"):
            given |= {"hidden_width": given.pop("shared_width"), "experts_used": 0}
        kinds = hf_config.get("layer_types") or hf_config["layers_block_type"]
        return given | {
            "inner": hf_config["mamba_expand"] * given["width"],
            "kv_heads": [
                given["kv_heads"] * (kind in ("attention", "full_attention")) for kind in kinds
            ],
            "rotates": hf_config.get("position_embedding_type") == "rope",
        }


class Model(granite.Model):
    config_type = Config
    hf_classes = ("GraniteMoeHybridForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **mamba2.names("model.layers.{}.mamba."),
        **nn.by_layer(
            "model.layers.{}.shared_mlp.",
            ffn_gate=nn.half("input_linear", 0),
            ffn_up=nn.half("input_linear", 1),
            ffn_down="output_linear",
            ffn_gate_shexp=nn.half("input_linear", 0),
            ffn_up_shexp=nn.half("input_linear", 1),
            ffn_down_shexp="output_linear",
        ),
        **nn.by_layer(
            "model.layers.{}.block_sparse_moe.",
            ffn_gate_inp="router.layer",
            ffn_gate_exps__weight=nn.half("input_linear.weight", 0),
            ffn_up_exps__weight=nn.half("input_linear.weight", 1),
            ffn_down_exps__weight="output_linear.weight",
        ),
    }

    def mixer(self, c: Config) -> Callable[[nn.Tensor, nn.Tensor], nn.Tensor]:
        return super().mixer(c) if c.kv_heads else mamba2.Mixer(c)
