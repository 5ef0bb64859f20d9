"""Phi-3.5-MoE: Phi-3 with LayerNorm, and experts that SparseMixer weighs."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import llama, phi3

_JITTER = 0.01


class Config(phi3.Config, nn.MixtureConfig):
    hf_defaults: ClassVar = {"rope_theta": 1e6}
    hf_requires: ClassVar = {**phi3.Config.hf_requires, "router_jitter_noise": (_JITTER,)}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, rope = super().hf_settings(hf_config), nn.hf_rope(hf_config)
        if rope.get("short_mscale") != rope.get("long_mscale"):
            raise UnsupportedError("A long_mscale other than short_mscale is not supported.")
        return given | {"rope_magnitude": rope.get("short_mscale", 1.0)}

    def norm(self, width: int = 0) -> nn.LayerNorm:
        return nn.LayerNorm(width or self.width, self.epsilon)


@nn.operation(lambda top, _: top.shape, row_wise=True)
def sparse_mixer(top: nn.Tensor, scores: nn.Tensor) -> nn.Tensor:
    """Each chosen expert's share in a softmax with those whose scores are just below its own."""
    own, others = top[..., None], scores[:, None]
    gap, size = own - others, own + nn.relu(nn.ggml("abs", others) - own)
    rivals = 1 - nn.ggml("step", -gap) - nn.ggml("step", gap - size * (2 * _JITTER))
    return 1 / nn.sum(nn.exp(-nn.clamp(gap, 0, math.inf)) * rivals)


class Mixture(nn.Mixture):
    def route(self, scores: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        chosen = nn.choose(scores, self._config.experts_used)
        return chosen, sparse_mixer(nn.pick(scores, chosen), scores)


class Model(llama.Model):
    config_type: ClassVar[type[Any]] = Config
    interleaved = False
    hf_classes = ("PhimoeForCausalLM", "PhiMoEForCausalLM")

    def begin(self, c: Any) -> None:
        self.rope_freqs = nn.LongRope(c)

    def block(self, c: Any) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), Mixture(c))
