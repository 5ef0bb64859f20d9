"""Qwen3-VL with experts."""

from typing import Any, ClassVar

import numpy as np

from llamaloom import nn

from . import qwen3vl


def _gate_or_up(which: int) -> nn.Source:
    def take(values: nn.Values, c: Any) -> nn.Values:
        upright = values if values.shape[-1] == c.width else values.swapaxes(-1, -2)
        return np.split(upright, 2, -2)[which]

    return nn.Source("experts.gate_up_proj", take)


def _down(values: nn.Values, c: Any) -> nn.Values:
    return values if values.shape[-2] == c.width else values.swapaxes(-1, -2)


class Model(qwen3vl.Model):
    hf_classes = ("Qwen3VLMoeForConditionalGeneration",)
    # The published checkpoints have each expert transposed.
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.mlp.",
            ffn_gate_exps__weight=_gate_or_up(0),
            ffn_up_exps__weight=_gate_or_up(1),
            ffn_down_exps__weight=nn.Source("experts.down_proj", _down),
        ),
    }
