"""Nemotron-H and Nemotron Nano 2: a layer is Mamba-2, attention with no positions, or an MLP."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import mamba, mamba2

_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def pattern(hf_config: Mapping[str, Any]) -> str:
    """A letter for each layer."""
    kinds = hf_config.get("layers_block_type") or hf_config.get("hybrid_override_pattern") or ""
    return "".join(_LETTERS.get(kind, kind[:1]) for kind in map(str, kinds))


class Config(mamba2.HybridConfig):
    """A layer with no `hidden_width` and no `kv_heads` is Mamba-2."""

    old_keys: ClassVar = {
        **nn.DecoderConfig.old_keys,
        "attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon",
    }
    harmless_keys = ("rope.scaling.finetuned", "moe_latent_size")
    hf_requires: ClassVar = {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",)}
    hf_mlp: ClassVar = "-", "intermediate_size"
    """The letter of its MLP layers, and the setting for their width."""

    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="layer_norm_epsilon", ge=0, le=1)
    head_size: int = nn.key(
        "attention.key_length", hf=("head_dim", "attention_head_dim"), default=0, ge=0, le=4096
    )

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, kinds, (mlp, width) = super().hf_settings(hf_config), pattern(hf_config), cls.hf_mlp
        if not set(kinds) <= {"M", "*", mlp}:
            raise UnsupportedError(f"The pattern of layers {kinds!r} is not supported.")
        return given | {
            "layers": len(kinds),
            "inner": given["steps"] * hf_config["mamba_head_dim"],
            "kv_heads": [given["kv_heads"] if kind == "*" else 0 for kind in kinds],
            "hidden_width": [hf_config[width] if kind == mlp else 0 for kind in kinds],
        }


class MLPBlock(nn.Module):
    def __init__(self, c: Config, mlp: Callable[[nn.Tensor], nn.Tensor]) -> None:
        self.attn_norm, self.mlp = c.norm(), mlp

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return self.mlp(self.attn_norm(x)) + x


class Model(mamba2.Model):
    config_type: ClassVar[type[Any]] = Config
    interleaved = True  # Nothing rotates, but llama.cpp's files and adapters have that order.
    hf_classes = ("NemotronHForCausalLM",)
    hf_names: ClassVar = {
        **mamba2.Model.hf_names,
        **nn.by_layer(
            "backbone.layers.{}.mixer.",
            **{f"attn_{one}": f"{one}_proj" for one in "qkv"},
            attn_output="o_proj",
            ffn_up="up_proj",
            ffn_down="down_proj",
        ),
    }

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return "E" not in pattern(hf_config)

    def block(self, c: Any) -> Any:
        if c.hidden_width:
            return MLPBlock(c, self.mlp(c))
        return mamba.Block(c, nn.SelfAttention(c, None) if c.kv_heads else mamba2.Mixer(c))

    def mlp(self, c: Any) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.MLP(c, nn.relu_squared)

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored)
        return name and name.replace("model.", "backbone.", 1)
