"""Granite 3 with experts, and in some models one more that all tokens share."""

from typing import ClassVar

from llamaloom import nn

from . import granite


class Model(granite.Model):
    hf_classes: ClassVar[tuple[str, ...]] = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.shared_mlp.",
            ffn_gate=nn.half("input_linear", 0),
            ffn_up=nn.half("input_linear", 1),
            ffn_down="output_linear",
            ffn_gate_shexp=nn.half("input_linear", 0),
            ffn_up_shexp=nn.half("input_linear", 1),
            ffn_down_shexp="output_linear",
        ),
        **nn.by_layer(
            "model.layers.{}.block_sparse_moe.",
            ffn_gate_inp="router.layer",
            ffn_gate_exps__weight=nn.half("input_linear.weight", 0),
            ffn_up_exps__weight=nn.half("input_linear.weight", 1),
            ffn_down_exps__weight="output_linear.weight",
        ),
    }
