"""GLM-4.5 to 4.7, and the text of GLM-4.5V and 4.6V."""

from typing import ClassVar

from llamaloom import nn

from . import _mrope


class Config(_mrope.Config, nn.MixtureConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5, "norm_topk_prob": True}
    hf_sections = 8, 12, 12

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration")

    def begin(self, c: Config) -> None:
        self.rope_freqs = c.rope()

    def block(self, c: Config) -> nn.Block:
        attention = nn.SelfAttention(c, self.rope_freqs)
        attention.attn_q_norm = nn.optional(c.norm(c.head_size))
        attention.attn_k_norm = nn.optional(c.norm(c.head_size))
        block = nn.Block(c, attention, nn.feed_forward(c), second="post_attention_norm")
        for path, layer in block.modules():
            if isinstance(layer, nn.Linear) and path.startswith(("attn_output", "ffn_down")):
                layer.accumulator = "bf16"  # F16 overflows.
        return block
