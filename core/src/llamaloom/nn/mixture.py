"""A mixture of experts (MoE): its config, its router, and any shared expert."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from ..errors import UnsupportedError
from . import experts
from .config import DecoderConfig, key
from .experts import Experts
from .functions import Gating, clamped_silu, gated, mean, sigmoid, softmax
from .layers import Bias, Linear, gated_mlp
from .mixers import GatedMLP
from .module import Module, optional
from .tensor import Tensor, sqrt

_SIGMOID = 2
_DENSE_MLP = re.compile(r"blk\.(\d{1,4})\.ffn_down\.weight")


class MixtureConfig(DecoderConfig):
    """The config of a mixture-of-experts decoder. With no experts, the model is dense."""

    dense_anywhere: ClassVar[bool] = False
    """Whether any layer may be dense, and not only the first few. A file's tensors say which."""
    counted_in_group: ClassVar[int] = 0
    """How many of its best experts rank a group. 0 means two with a sigmoid, and otherwise one."""
    large_activations: ClassVar[bool] = False
    """Whether the experts' hidden values overflow F16. They are then normalized on the way."""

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
    dense_at: list[int] = key("dense_at", default=[], exclude=True)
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
        settings, every = super().hf_settings(hf_config), hf_config.get("moe_layer_freq", 1)
        dense = [*(hf_config.get("mlp_only_layers") or ())]
        if kinds := hf_config.get("mlp_layer_types"):
            dense = [layer for layer, kind in enumerate(kinds) if kind == "dense"]
        elif isinstance(every, list):
            dense = [layer for layer, sparse in enumerate(every) if not sparse]
        leading = sum(place == layer for place, layer in enumerate(dense))
        periodic = hf_config.get("decoder_sparse_step", 1) != 1 or (
            not isinstance(every, list) and every != 1
        )
        scattered = leading < len(dense) or (hf_config.get("mlp_only_layers") and not kinds)
        if periodic or (scattered and not cls.dense_anywhere):
            raise UnsupportedError("Dense layers among those with experts are not supported.")
        if kinds or dense:
            settings |= {"dense_layers": leading, "dense_at": dense}
        return settings

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        found = map(_DENSE_MLP.fullmatch, shapes if cls.dense_anywhere else ())
        return super().shape_settings(shapes) | {"dense_at": [int(m[1]) for m in found if m]}

    @property
    def is_dense(self) -> bool:
        """Whether the layer that `at` chose has no experts."""
        return not self.experts or self.layer < self.dense_layers or self.layer in self.dense_at


class ClampedConfig(MixtureConfig):
    """The config of a mixture whose gates are clamped, with a limit for each layer. 0 is none."""

    clamps_after: ClassVar[bool] = False
    """Whether a gate is clamped after its activation."""

    expert_limits: list[float] | float = key("swiglu_clamp_exp", default=0.0)
    shared_limits: list[float] | float = key("swiglu_clamp_shexp", default=0.0)
    """For shared experts and dense layers."""

    @model_validator(mode="after")
    def _check_limits(self) -> "ClampedConfig":
        for limits in self.expert_limits, self.shared_limits:
            if isinstance(limits, list) and len(limits) != self.layers:
                raise ValueError(f"the gates' limits are not for {self.layers} layers")
        return self

    def gates(self) -> tuple[Gating, Gating]:
        """This layer's gating of routed experts and of other MLPs, as `feed_forward` takes them."""

        def gating(limits: list[float] | float) -> Gating:
            limit = limits[self.layer] if isinstance(limits, list) else limits
            return clamped_silu(limit, after=self.clamps_after)

        return gating(self.expert_limits), gating(self.shared_limits)


class Mixture(Module):
    """A mixture-of-experts MLP: a router, the routed experts, and any shared expert."""

    flat = True

    def __init__(
        self, c: MixtureConfig, activation: Gating = "silu", shared_activation: Gating = "silu"
    ) -> None:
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
        self.shared = _Shared(c.width, shared, shared_activation) if shared else None

    def __call__(self, x: Tensor, scores: Tensor | None = None) -> Tensor:
        """`scores` are the router's, if it reads something other than `x`."""
        chosen, shares = self.route(scores or self.ffn_gate_inp(x))
        hidden, down = self.hidden(x, chosen), self.ffn_down_exps
        if self._config.large_activations and not down.bias:
            size = sqrt(mean(hidden * hidden, keepdims=True) + 1)
            hidden, shares = hidden / size, shares * size.reshape(*shares.shape)
        mixed = experts.blend(down(hidden, chosen), shares)
        return mixed + self.shared(x) if self.shared else mixed

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their routing weights."""
        c = self._config
        apart = c.gating == _SIGMOID or (not c.gating and self.exp_probs_b)
        shares = sigmoid(scores) if apart else softmax(scores)
        merits = self.exp_probs_b(shares) if self.exp_probs_b else shares
        if c.groups > 1:
            counted = min(c.counted_in_group or (2 if apart else 1), c.experts // c.groups)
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


def feed_forward(
    c: MixtureConfig, activation: Gating = "silu", dense_activation: Gating = "silu"
) -> Mixture | GatedMLP:
    """This layer's MLP: a mixture of experts, or a gated MLP if the layer is dense.

    `activation` is the routed experts'. A shared expert has that of the dense layers.
    """
    return GatedMLP(c, dense_activation) if c.is_dense else Mixture(c, activation, dense_activation)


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

    def __init__(self, width: int, hidden: int, activation: Gating) -> None:
        self.ffn_gate_shexp = Linear(width, hidden)
        self.ffn_up_shexp = Linear(width, hidden)
        self.ffn_down_shexp = Linear(hidden, width)
        self.ffn_gate_inp_shexp = optional(Linear(width, 1))
        self._activation: Gating = activation

    def __call__(self, x: Tensor) -> Tensor:
        layers = self.ffn_gate_shexp, self.ffn_up_shexp, self.ffn_down_shexp
        y = gated_mlp(x, *layers, self._activation)
        return y * sigmoid(self.ffn_gate_inp_shexp(x)) if self.ffn_gate_inp_shexp else y
