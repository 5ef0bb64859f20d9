"""GPT-2, which has a learned embedding for each position."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_requires: ClassVar = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        return given | {"hidden_width": hf_config.get("n_inner") or 4 * given["width"]}


def names(linear: Callable[[str], str | nn.Source]) -> nn.Names:
    """`linear` says how a checkpoint has the matrix of a name."""
    return {
        "token_embd": "wte",
        "position_embd": "wpe",
        **nn.by_layer(
            "h.{}.",
            attn_norm="ln_1",
            attn_qkv=linear("attn.c_attn"),
            attn_output=linear("attn.c_proj"),
            ffn_norm="ln_2",
            ffn_up=linear("mlp.c_fc"),
            ffn_down=linear("mlp.c_proj"),
        ),
        "output_norm": "ln_f",
        "output": "lm_head",
    }


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    hf_classes = ("GPT2LMHeadModel",)
    hf_names: ClassVar = names(lambda name: nn.Source(name, lambda values, _: values.T))

    def begin(self, c: Config) -> None:
        self.position_embd = nn.Embedding(c.context_length, c.width, exact=True)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, None), nn.MLP(c, nn.gelu_tanh))

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return self.token_embd(batch.tokens) + self.position_embd(batch.positions)
