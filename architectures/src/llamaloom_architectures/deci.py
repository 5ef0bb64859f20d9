"""DeciLM, and Llama Nemotron Super and Ultra: Llama with each layer pruned in its own way."""

from collections.abc import Mapping
from typing import Any

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_WIDTH_STEP = 256


class Config(nn.DecoderConfig):
    """With no `kv_heads` a matrix stands in for attention, and with no `heads` nothing does."""

    hf_ropes = (*nn.DecoderConfig.hf_ropes, "dynamic")  # It acts only beyond the trained context.

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        if "block_configs" not in hf_config:
            return given | {"kv_heads": hf_config["num_key_value_heads_per_layer"]}
        sizes = [_sizes(one, given["heads"], given["width"]) for one in hf_config["block_configs"]]
        by_name = {name: [one[name] for one in sizes] for name in sizes[0]}
        return given | by_name | {"head_size": given["width"] // given["heads"]}


def _sizes(block: Mapping[str, Any], heads: int, width: int) -> dict[str, int]:
    attention, mlp = block["attention"], block["ffn"]
    if attention.get("window_length") or mlp.get("replace_with_linear"):
        raise UnsupportedError("A window_length, or a matrix in place of an MLP, is not supported.")
    group, hidden = attention["n_heads_in_group"], int(2 * (mlp["ffn_mult"] or 0) * width / 3)
    return {
        "heads": heads if group or attention["replace_with_linear"] else 0,
        "kv_heads": heads // group if group else 0,
        "hidden_width": hidden + -hidden % _WIDTH_STEP,
    }


class Block(nn.Module):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        self.attn_norm = c.norm() if c.heads else None
        self.mixer = nn.SelfAttention(c, rope) if c.kv_heads else None
        self.attn_output = nn.Linear(c.width, c.width) if c.heads and not c.kv_heads else None
        self.ffn_norm = c.norm() if c.hidden_width else None
        self.mlp = nn.GatedMLP(c) if c.hidden_width else None

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        if self.attn_norm and self.mixer:
            x = x + self.mixer(self.attn_norm(x), positions)
        elif self.attn_norm and self.attn_output:
            x = x + self.attn_output(self.attn_norm(x))
        return x + self.mlp(self.ffn_norm(x)) if self.ffn_norm and self.mlp else x


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("DeciLMForCausalLM",)

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs)

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace(".linear_attn.", ".o_proj."))
