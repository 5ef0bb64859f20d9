"""Maps GGUF's tensor names to those of a Hugging Face checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]


class Source(NamedTuple):
    """A checkpoint's tensor of another shape, and how to make a weight of it, given the config."""

    name: str
    change: Callable[[Values, Any], Values]


Names = Mapping[str, str | Source | tuple[str | Source, ...]]
"""From a module's or a weight's path to its name in a checkpoint, or to several that it may have.

`{}` is a layer's number. A name with `{expert}` stands for the stack of all experts' tensors.
For a table that stays on disk, one with `{shard}` stands for the rows of all its shards.
"""


def by_layer(prefix: str, *, ours: str = "blk.{}.", **names: Any) -> Names:
    """For the modules of a layer, whose names all start with `prefix`. `__` stands for a dot."""

    def prefixed(name: str | Source) -> str | Source:
        return prefix + name if isinstance(name, str) else name._replace(name=prefix + name.name)

    return {
        ours + path.replace("__", "."): tuple(map(prefixed, own if type(own) is tuple else [own]))
        for path, own in names.items()
    }


def half(name: str, which: int, *, axis: int = -2) -> Source:
    """One half of a fused tensor that has a gate and then an up projection."""
    return Source(name, lambda values, _: np.split(values, 2, axis)[which])


def grouped_qkv(name: str) -> Source:
    """A fused QKV projection that has each key-value head's queries, key and value together."""

    def sort(values: Values, config: Any) -> Values:
        groups = values.reshape(config.kv_heads, -1, config.head_size, *values.shape[1:])
        parts = np.split(groups, [-2, -1], 1)
        return np.concatenate([part.reshape(-1, *values.shape[1:]) for part in parts])

    return Source(name, sort)


DECODER_NAMES: Names = {
    "token_embd": "model.embed_tokens",
    **by_layer(
        "model.layers.{}.",
        attn_norm="input_layernorm",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_qkv="self_attn.qkv_proj",
        attn_q_norm="self_attn.q_norm",
        attn_k_norm="self_attn.k_norm",
        attn_output="self_attn.o_proj",
        ffn_norm="post_attention_layernorm",
        post_attention_norm="post_attention_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    ),
    **by_layer(
        "model.layers.{}.mlp.",
        ffn_gate="gate_proj",
        ffn_up="up_proj",
        ffn_down="down_proj",
        ffn_gate_inp="gate",
        exp_probs_b__bias="gate.e_score_correction_bias",
        ffn_gate_exps__weight=(
            "experts.{expert}.gate_proj.weight",
            half("experts.gate_up_proj", 0),
        ),
        ffn_up_exps__weight=("experts.{expert}.up_proj.weight", half("experts.gate_up_proj", 1)),
        ffn_down_exps__weight=("experts.{expert}.down_proj.weight", "experts.down_proj"),
        ffn_gate_inp_shexp="shared_expert_gate",
        ffn_gate_shexp=("shared_expert.gate_proj", "shared_experts.gate_proj"),
        ffn_up_shexp=("shared_expert.up_proj", "shared_experts.up_proj"),
        ffn_down_shexp=("shared_expert.down_proj", "shared_experts.down_proj"),
    ),
    "output_norm": "model.norm",
    "output": "lm_head",
}
"""What most decoders in transformers call each module."""
