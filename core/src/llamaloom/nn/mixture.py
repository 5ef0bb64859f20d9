"""A mixture of experts (MoE): its config, its router, and any shared expert."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import model_validator

from ..errors import UnsupportedError
from . import experts
from .config import DecoderConfig, key
from .experts import Experts
from .functions import Gating, gated, sigmoid, softmax
from .layers import Bias, Linear, gated_mlp
from .mixers import GatedMLP
from .module import Module, optional
from .tensor import Tensor

_SIGMOID = 2


class MixtureConfig(DecoderConfig):
    """The config of a mixture-of-experts decoder. With no experts, the model is dense."""

    experts: int = key(
        "expert_count",
        hf=("num_experts", "num_local_experts", "n_routed_experts"),
        default=0,
        ge=0,
        le=4096,
    )
    experts_used: int = key(
        "expert_used_count", hf=("num_experts_per_tok", "top_k_experts"), default=0, ge=0
    )
    expert_width: int = key(
        "expert_feed_forward_length", hf="moe_intermediate_size", default=0, ge=0
    )
    shared_width: int = key(
        "expert_shared_feed_forward_length",
        hf=("shared_expert_intermediate_size", "shared_intermediate_size"),
        default=0,
        ge=0,
    )
    shared_experts: int = key("expert_shared_count", hf="n_shared_experts", default=0, ge=0)
    dense_layers: int = key(
        "leading_dense_block_count", hf="first_k_dense_replace", default=0, ge=0
    )
    gating: Literal[0, 1, 2] = key("expert_gating_func", default=0)
    """1 is a softmax, and 2 a sigmoid. 0 is a sigmoid where the choice has a bias."""
    normalize: bool = key("expert_weights_norm", hf="norm_topk_prob", default=True)
    routed_scale: float = key("expert_weights_scale", hf="routed_scaling_factor", default=1.0)
    groups: int = key("expert_group_count", hf="n_group", default=1, ge=0)
    groups_used: int = key("expert_group_used_count", hf="topk_group", default=1, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _accept_no_dense_width(cls, keys: dict[str, Any]) -> dict[str, Any]:
        width = keys.get("expert_width") or keys.get("expert_feed_forward_length")
        given = keys.get("hidden_width") or keys.get("feed_forward_length")
        return keys | {"feed_forward_length": width} if width and not given else keys

    @model_validator(mode="after")
    def _check_experts(self) -> "MixtureConfig":
        if self.experts and not 0 < self.experts_used <= self.experts:
            raise ValueError(f"{self.experts_used} of {self.experts} experts cannot be used")
        if self.groups > 1 and (
            self.experts % self.groups or not 0 < self.groups_used <= self.groups
        ):
            raise ValueError(f"{self.groups_used} of {self.groups} groups cannot be used")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        every = hf_config.get("decoder_sparse_step", 1), hf_config.get("moe_layer_freq", 1)
        if hf_config.get("mlp_only_layers") or every != (1, 1):
            raise UnsupportedError("Dense layers among those with experts are not supported.")
        return super().hf_settings(hf_config)


class Mixture(Module):
    """A mixture-of-experts MLP: a router, the routed experts, and any shared expert."""

    flat = True

    def __init__(self, c: MixtureConfig, activation: Gating = "silu") -> None:
        self._config, self._width = c, c.expert_width or c.hidden_width
        self._activation: Gating = activation
        self.ffn_gate_inp = Linear(c.width, c.experts)
        self.exp_probs_b = optional(Bias(c.experts))
        """A bias that counts in the choice of experts, and not in their routing weights."""
        self.ffn_gate_exps = Experts(c.experts, c.width, self._width)
        self.ffn_up_exps = Experts(c.experts, c.width, self._width)
        self.ffn_gate_up_exps: Experts | None = _Both(self.ffn_gate_exps, self.ffn_up_exps)
        self.ffn_down_exps = Experts(c.experts, self._width, c.width)
        shared = c.shared_width or c.shared_experts * self._width
        self.shared = _Shared(c.width, shared) if shared else None

    def __call__(self, x: Tensor, scores: Tensor | None = None) -> Tensor:
        """`scores` are the router's, if it reads something other than `x`."""
        chosen, shares = self.route(scores or self.ffn_gate_inp(x))
        mixed = experts.blend(self.ffn_down_exps(self.hidden(x, chosen), chosen), shares)
        return mixed + self.shared(x) if self.shared else mixed

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their routing weights."""
        c = self._config
        apart = c.gating == _SIGMOID or (not c.gating and self.exp_probs_b)
        shares = sigmoid(scores) if apart else softmax(scores)
        merits = self.exp_probs_b(shares) if self.exp_probs_b else shares
        if c.groups > 1:
            counted = min(2 if apart else 1, c.experts // c.groups)
            merits = experts.best_groups(
                merits, groups=c.groups, used=c.groups_used, counted=counted
            )
        chosen = experts.choose(merits, c.experts_used)
        scale = c.routed_scale or 1
        return chosen, experts.pick(shares, chosen, normalize=c.normalize, scale=scale)

    def hidden(self, x: Tensor, chosen: Tensor) -> Tensor:
        if self._activation == "silu" and not self.ffn_gate_up_exps:
            return experts.expert_gate(x, chosen, self.ffn_gate_exps, self.ffn_up_exps)
        return gated(*self.gate_and_up(x, chosen), self._activation)

    def gate_and_up(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        if not self.ffn_gate_up_exps:
            return self.ffn_gate_exps(x, chosen), self.ffn_up_exps(x, chosen)
        gate, up = self.ffn_gate_up_exps(x, chosen).split(self._width, self._width)
        return gate, up


def feed_forward(c: MixtureConfig) -> Mixture | GatedMLP:
    """This layer's MLP: a mixture of experts, or a gated MLP if the layer is dense."""
    return Mixture(c) if c.experts and c.layer >= c.dense_layers else GatedMLP(c)


class _Both(Experts):
    """The experts' gate and up projections, which some files store as one."""

    optional = True

    def __init__(self, gate: Experts, up: Experts) -> None:
        super().__init__(gate.count, gate.inputs, 2 * gate.outputs)
        self._parts = gate, up

    def found(self) -> None:
        self.stand_in_for(self._parts)
        for part in self._parts:
            vars(part).update(weight=None, bias=None, scale=None)


class _Shared(Module):
    flat = True

    def __init__(self, width: int, hidden: int) -> None:
        self.ffn_gate_shexp = Linear(width, hidden)
        self.ffn_up_shexp = Linear(width, hidden)
        self.ffn_down_shexp = Linear(hidden, width)
        self.ffn_gate_inp_shexp = optional(Linear(width, 1))

    def __call__(self, x: Tensor) -> Tensor:
        y = gated_mlp(x, self.ffn_gate_shexp, self.ffn_up_shexp, self.ffn_down_shexp)
        return y * sigmoid(self.ffn_gate_inp_shexp(x)) if self.ffn_gate_inp_shexp else y
