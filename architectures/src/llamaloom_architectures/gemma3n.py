"""Gemma 3n's text side: several residual streams (AltUp), LAuReL, and sparse activations."""

import functools
import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from llamaloom import nn

from . import gemma4

_RANK = "laurel_rank"


class Config(nn.DecoderConfig):
    hf_windows = True
    hf_defaults: ClassVar = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    hf_requires: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "altup_correct_scale": (True,),
    }

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=5)
    window_base: float = nn.key("rope.freq_base_swa", default=10000.0, gt=1, le=1e30)
    sharing: int = nn.key("attention.shared_kv_layers", hf="num_kv_shared_layers", ge=0)
    own_width: int = nn.key(
        "embedding_length_per_layer_input", hf="hidden_size_per_layer_input", gt=0
    )
    logit_cap: float = nn.key(
        "final_logit_softcapping", hf="final_logit_softcapping", default=30.0, ge=0
    )
    streams: int = nn.key("altup.num_inputs", hf="altup_num_inputs", gt=1, le=64)
    active: Literal[0] = nn.key("altup.active_idx", hf="altup_active_idx", default=0)
    cutoffs: list[Annotated[float, Field(allow_inf_nan=True)]] = nn.key("activation_sparsity_scale")
    """For each layer, how many standard deviations above their mean the gates begin."""
    rank: int = nn.key(_RANK, hf="laurel_rank", default=64, gt=0, exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        local = (hf_config.get("rope_parameters") or {}).get("sliding_attention", {})
        shares = hf_config["activation_sparsity_pattern"]
        return super().hf_settings(hf_config) | {
            "window_base": local.get("rope_theta", hf_config["rope_local_base_freq"]),
            "cutoffs": [NormalDist().inv_cdf(share) if share else -math.inf for share in shares],
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return {_RANK: shapes.get("blk.0.laurel_l.weight", (64,))[0]}

    # What Gemma 4's layers read. Here a sliding window changes no size.
    @property
    def window_head_size(self) -> int:
        return self.head_size

    @property
    def window_rope_size(self) -> int:
        return self.rope_size


def _sparse_gate(cutoff: float, gate: nn.Tensor, up: nn.Tensor) -> nn.Tensor:
    gate = gate - nn.mean(gate, keepdims=True)
    deviation = nn.sqrt(nn.mean(gate * gate, keepdims=True))
    return nn.gated(nn.relu(gate - deviation * cutoff), up, "gelu_tanh")


def _with_first(first: nn.Tensor, others: nn.Tensor) -> nn.Tensor:
    """The streams, with the others scaled to the magnitude of the first."""
    wanted, own = (nn.mean(x * x, keepdims=True) for x in (first, others))
    scaled = others * nn.sqrt(wanted / nn.clamp(own, 1e-5, math.inf))
    return nn.join(first.join_heads(), scaled.join_heads()).split_heads(first.shape[-1])


class Block(nn.Module):
    """AltUp predicts every stream, computes the first, and corrects all by its surprise."""

    def __init__(self, c: Config, mixer: gemma4.Attention) -> None:
        cutoff, count = c.cutoffs[c.layer], c.streams
        sparse = functools.partial(_sparse_gate, cutoff)
        gating: nn.Gating = "gelu_tanh" if cutoff == -math.inf else sparse
        self.altup_router_norm, self.altup_router = c.norm(), nn.Linear(c.width, count)
        self.altup_predict_coef = nn.Linear(count, count * count)
        self.altup_correct_coef = nn.Linear(count, count)
        self.attn_norm, self.mixer, self.post_attention_norm = c.norm(), mixer, c.norm()
        self.laurel_l, self.laurel_r = nn.Linear(c.width, c.rank), nn.Linear(c.rank, c.width)
        self.laurel_post_norm = c.norm()
        self.ffn_norm, self.mlp, self.post_ffw_norm = c.norm(), nn.GatedMLP(c, gating), c.norm()
        self.altup_correct_scale, self.inp_gate = nn.Scale(c.width), nn.Linear(c.width, c.own_width)
        self.proj, self.post_norm = nn.Linear(c.own_width, c.width), c.norm()

    def __call__(
        self, streams: nn.Tensor, positions: nn.Tensor, own: nn.Tensor, memories: Any
    ) -> nn.Tensor:
        count = streams.shape[1]
        mixing = self.altup_predict_coef(self.route(streams[:, 0])).split_heads(count)
        mixing = mixing + nn.constant(np.eye(count))
        predicted = nn.read_streams(streams, mixing[:, 0])

        normed = self.attn_norm(predicted)
        x = predicted + self.post_attention_norm(self.mixer(normed, positions, memories))
        x = (x + normed + self.laurel_post_norm(self.laurel_r(self.laurel_l(normed)))) * 0.5**0.5
        x = x + self.post_ffw_norm(self.mlp(self.ffn_norm(x)))

        shares = self.altup_correct_coef(self.route(x)) + 1
        streams = nn.write_streams(streams, x - predicted, shares, mixing.mT)
        gate = self.inp_gate(self.altup_correct_scale(streams[:, 0]))
        added = self.post_norm(self.proj(nn.gated(gate, own, "gelu_tanh")))
        return streams + added[:, None] * nn.constant(np.arange(count)[:, None] > 0)

    def route(self, x: nn.Tensor) -> nn.Tensor:
        return nn.tanh(self.altup_router(self.altup_router_norm(x)) / x.shape[1])


class Model(gemma4.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes = ("Gemma3nForCausalLM", "Gemma3nForConditionalGeneration")
    hf_names: ClassVar = {
        **gemma4.Model.hf_names,
        "altup_proj": "model.altup_projections.{expert}",
        "altup_unembd_proj": "model.altup_unembed_projections.{expert}",
        **nn.by_layer(
            "model.layers.{}.",
            altup_router="altup.modality_router",
            altup_router_norm="altup.router_norm",
            altup_predict_coef="altup.prediction_coefs",
            altup_correct_coef="altup.correction_coefs",
            altup_correct_scale__weight="altup.correct_output_scale",
            laurel_l="laurel.linear_left",
            laurel_r="laurel.linear_right",
            laurel_post_norm="laurel.post_laurel_norm",
        ),
    }

    def __init__(self, c: Any) -> None:
        super().__init__(c)
        self.altup_unembd_proj = nn.HeadLinear(c.streams - 1, c.width, c.width)

    def begin(self, c: Any) -> None:
        super().begin(c)
        self.altup_proj = nn.HeadLinear(c.streams - 1, c.width, c.width)

    def block(self, c: Any) -> Any:
        return Block(c, self.mixer(c))

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        c, memories = self.config, dict[nn.Attention, nn.Tensor]()
        x, own = self.inputs(batch)
        streams = _with_first(x[:, None], self.altup_proj(x[:, None].repeat_heads(c.streams - 1)))
        for block, part in zip(self.blk, own, strict=False):
            streams = block(streams, batch.positions, part, memories)
        streams = _with_first(streams[:, :1], self.altup_unembd_proj(streams[:, 1:]))
        return nn.soft_cap(self.logits(nn.mean(streams, 1)), c.logit_cap)

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, nn.Values]:
        """llama.cpp wants keys and values even in the layers that share another's."""
        c = self.config
        matrix = np.zeros((c.kv_heads * c.head_size, c.width), np.float32)
        unused = {"k": matrix, "v": matrix, "k_norm": matrix[: c.head_size, 0]}
        sharing = range(c.layers - c.sharing, c.layers)
        return {f"blk.{n}.attn_{part}.weight": unused[part] for n in sharing for part in unused}
