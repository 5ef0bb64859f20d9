"""Apertus: QK-norm, and an MLP whose activation, xIELU, is learned."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

_PARAMETERS = "alpha_p", "alpha_n", "beta", "eps"


class Config(nn.DecoderConfig):
    """GGUF has xIELU's parameters as keys, and a checkpoint as tensors."""

    hf_defaults: ClassVar = {"rope_theta": 1.2e7}
    hf_requires: ClassVar = {"hidden_act": ("xielu",), "post_norm": (False,)}

    alpha_p: list[float] | float = nn.key("xielu.alpha_p")
    alpha_n: list[float] | float = nn.key("xielu.alpha_n")
    beta: list[float] | float = nn.key("xielu.beta")
    eps: list[float] | float = nn.key("xielu.eps")

    @model_validator(mode="after")
    def _check_parameters(self) -> "Config":
        for name in _PARAMETERS:
            if isinstance(each := getattr(self, name), list) and len(each) != self.layers:
                raise ValueError(f"xielu.{name} is not for {self.layers} layers")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | dict.fromkeys(_PARAMETERS, 0.0)  # See tensor_keys.


@nn.operation(row_wise=True)
def xielu(x: nn.Tensor, alpha_p: float, alpha_n: float, beta: float, eps: float) -> nn.Tensor:
    above = x * x * float(np.logaddexp(0, alpha_p))
    below = nn.ggml("expm1", nn.clamp(x, -math.inf, eps)) - x
    below = below * float(beta + np.logaddexp(0, alpha_n))
    return below + (above - below) * nn.ggml("step", x) + x * beta


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("ApertusForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.", attn_norm="attention_layernorm", ffn_norm="feedforward_layernorm"
        ),
    }

    def block(self, c: Config) -> nn.Block:
        own = [float(np.broadcast_to(getattr(c, name), c.layers)[c.layer]) for name in _PARAMETERS]
        mlp = nn.MLP(c, lambda x: xielu(x, *own))
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), mlp)

    def usual_hf_name(self, stored: str) -> str | None:
        return None if ".act_fn." in stored else super().usual_hf_name(stored)

    def tensor_keys(self, read: Callable[[str], nn.Values]) -> dict[str, Any]:
        paths = [f"model.layers.{layer}.mlp.act_fn." for layer in range(self.config.layers)]
        return {f"xielu.{name}": [read(one + name).item() for one in paths] for name in _PARAMETERS}
