"""Llama 1 to 3 and the many models of their shape: Mistral, Mixtral, SmolLM, TinyLlama, Yi."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    harmless_keys = ("rope.scaling.finetuned",)

    yarn_slope: float = nn.key("rope.scaling.yarn_log_multiplier", default=0.0, ge=0)
    """In files from Mistral's own format, 1 takes YaRN's factor on the attention back."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        kind = hf_config["architectures"][0]
        base = {"rope_theta": 1e6} if kind.startswith("Mixtral") else {}
        windows = kind.startswith(("Mistral", "Mixtral"))
        return super().hf_settings({**base, **hf_config, "use_sliding_window": windows})


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes: ClassVar[tuple[str, ...]] = (
        "LlamaForCausalLM",
        "LLaMAForCausalLM",
        "LlamaModel",
        "MistralForCausalLM",
        "MistralModel",
        "MixtralForCausalLM",
    )

    def begin(self, c: Config) -> None:
        super().begin(c)
        if (rope := self.rope_freqs).yarn_mix:
            rope.magnitude /= 1 + 0.1 * c.yarn_slope * math.log(rope.stretch)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.feed_forward(c))

    def usual_hf_name(self, stored: str) -> str | None:
        if stored.startswith("model.connector."):  # Idefics3's projector.
            return None
        for old, new in (
            ("block_sparse_moe", "mlp"),
            ("w1", "gate_proj"),
            ("w2", "down_proj"),
            ("w3", "up_proj"),
        ):
            stored = stored.replace(f".{old}.", f".{new}.")
        return super().usual_hf_name(stored.replace("model.text_model.", "model."))
