"""Granite 4 H: Mamba-2 in most layers, and in some sizes experts."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import granite, granitemoe, mamba2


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
    hf_names: ClassVar = {**granitemoe.Model.hf_names, **mamba2.names("model.layers.{}.mamba.")}

    def mixer(self, c: Config) -> Callable[[nn.Tensor, nn.Tensor], nn.Tensor]:
        return super().mixer(c) if c.kv_heads else mamba2.Mixer(c)
