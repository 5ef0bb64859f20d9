"""Nomic Embed 2: BERT with RoPE, and experts without a gate in every other layer."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import dbrx, nomic_bert


class Config(nomic_bert.Config):
    hf_requires: ClassVar = {
        **nomic_bert.Config.hf_requires,
        **dict.fromkeys(("hidden_act", "activation_function"), ("gelu",)),
        **dict.fromkeys(("moe_normalize_expert_weights", "expert_choice_router"), (False,)),
    }

    experts: int = nn.key("expert_count", hf="num_experts", gt=0, le=4096)
    experts_used: int = nn.key("expert_used_count", hf="moe_top_k", gt=0)
    period: int = nn.key("moe_every_n_layers", hf="moe_every_n_layers", gt=1)


class Mixture(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        self.ffn_gate_inp, self._used = nn.Linear(c.width, c.experts), c.experts_used
        self.ffn_up_exps = nn.Experts(c.experts, c.width, c.hidden_width)
        self.ffn_down_exps = nn.Experts(c.experts, c.hidden_width, c.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        shares = nn.softmax(self.ffn_gate_inp(x))
        chosen = nn.choose(shares, self._used)
        each = self.ffn_down_exps(nn.gelu(self.ffn_up_exps(x, chosen)), chosen)
        return nn.blend(each, nn.pick(shares, chosen))


class Model(nomic_bert.Model):
    config_type = Config
    hf_names: ClassVar = {
        **nomic_bert.Model.hf_names,
        **nn.by_layer(
            "encoder.layers.{}.mlp.",
            ffn_up="fc1",
            ffn_gate_inp="router.layer",
            ffn_up_exps__weight=dbrx.by_expert("experts.mlp.w1"),
            ffn_down_exps__weight=dbrx.by_expert("experts.mlp.w2", transposed=True),
        ),
    }

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return not super().converts(hf_config)

    def mlp(self, c: Any) -> Callable[[nn.Tensor], nn.Tensor]:
        return Mixture(c) if c.layer % c.period == 1 else nn.MLP(c, nn.gelu)

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.endswith(".experts.bias") else stored

    def tensor_keys(self, read: Callable[[str], nn.Values]) -> dict[str, Any]:
        for layer in range(1, self.config.layers, self.config.period):
            if read(name := f"encoder.layers.{layer}.mlp.experts.bias").any():
                raise UnsupportedError(
                    f"{name} is not zero, which GGUF cannot hold. Use another model."
                )
        return {}
