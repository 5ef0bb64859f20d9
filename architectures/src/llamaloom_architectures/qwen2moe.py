"""Qwen 1.5 and 2 with experts, and one more that all tokens share."""

from llamaloom import nn


class Config(nn.MixtureConfig):
    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Qwen2MoeForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        c.shared_width = c.shared_width or c.hidden_width
        c.expert_width = c.expert_width or c.hidden_width // c.experts_used  # In early files.
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.Mixture(c))
