"""Jamba: Mamba in most layers, attention with no positions in the others, and experts in some."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import mamba


class Config(nn.MixtureConfig, mamba.HybridConfig):
    dense_anywhere = True

    normalize: bool = nn.key("expert_weights_norm", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        layers, width = range(given["layers"]), given["width"]

        def has(kind: str, layer: int) -> bool:
            period, offset = hf_config[f"{kind}_layer_period"], hf_config[f"{kind}_layer_offset"]
            return bool(layer % period == offset)

        return given | {
            "inner": hf_config["mamba_expand"] * width,
            "steps": -(-width // 16) if given["steps"] == "auto" else given["steps"],
            "kv_heads": [given["kv_heads"] if has("attn", n) else 0 for n in layers],
            "dense_at": [n for n in layers if given["experts"] == 1 or not has("expert", n)],
        }


class Mixer(mamba.Mixer):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.ssm_dt_norm = c.norm(c.steps)
        self.ssm_b_norm, self.ssm_c_norm = c.norm(c.state_size), c.norm(c.state_size)

    def normalize(self, *parts: nn.Tensor) -> list[nn.Tensor]:
        step, write, read = parts
        return [self.ssm_dt_norm(step), self.ssm_b_norm(write), self.ssm_c_norm(read)]


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("JambaForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **mamba.names("model.layers.{}.mamba."),
        **nn.by_layer(
            "model.layers.{}.",
            **{f"ssm_{one}_norm": f"mamba.{one}_layernorm" for one in ("dt", "b", "c")},
            ffn_norm="pre_ff_layernorm",
            ffn_gate_inp="mlp.router",
        ),
        "output_norm": "model.final_layernorm",
    }

    def begin(self, c: Config) -> None:
        """It needs no positions."""

    def block(self, c: Config) -> nn.Block:
        mixer = nn.SelfAttention(c, None) if c.kv_heads else Mixer(c)
        return nn.Block(c, mixer, nn.feed_forward(c))

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace(".feed_forward.", ".mlp."))
