"""EmbeddingGemma 2's text side: Gemma 4 that looks both ways, with a projection after it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from llamaloom import nn

from . import gemma4


class Config(gemma4.Config):
    hf_requires: ClassVar = {"hidden_activation": ("gelu_pytorch_tanh",)}
    hf_ropes = ("default",)

    causal: Literal[False] = nn.key("attention.causal", default=False)
    own_width: int = nn.key(
        "embedding_length_per_layer_input", hf="hidden_size_per_layer_input", gt=0
    )
    logit_cap: float = nn.key("final_logit_softcapping", default=0.0, ge=0, le=0)
    output_width: int = nn.key("embedding_length_out", hf="embedding_dim", gt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings({"attention_k_eq_v": True, **hf_config})
        return settings | {"causal": False, "window": 2 * settings["window"]}

    @property
    def own_window(self) -> int:
        """GGUF's window reaches to both sides of a token."""
        return super().own_window and self.window // 2 + 1


class Model(gemma4.Model):
    config_type = Config
    hf_classes = ("EmbeddingGemma2Model", "EmbeddingGemma2TextModel")
    hf_names: ClassVar = {
        **gemma4.Model.hf_names,
        "per_layer_model_proj": "ple.per_layer_model_projection",
        "per_layer_proj_norm": "ple.per_layer_projection_norm",
        **nn.by_layer(
            "model.layers.{}.ple_block.",
            inp_gate="per_layer_input_gate",
            proj="per_layer_projection",
            post_norm="post_per_layer_input_norm",
        ),
        "output": "embedding_projection",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        del self.per_layer_token_embd, self.image_entry
        self.output = nn.Linear(c.width, c.output_width)

    def __call__(self, batch: nn.Inputs) -> Any:
        c, memories = self.config, dict[nn.Attention, nn.Tensor]()
        x = self.token_embd(batch.tokens) * math.sqrt(c.width)
        made = (self.per_layer_model_proj(x) * c.width**-0.5).split_heads(c.own_width)
        own = self.per_layer_proj_norm(made)
        for layer, block in enumerate(self.blk):
            x = block(x, batch.positions, own[:, layer], memories)
        return nn.Encoding(self.output(self.output_norm(x)))

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.removeprefix("model."))
