"""Orion-14B: Llama with LayerNorm."""

from llamaloom import nn


class Config(nn.LayerNormConfig):
    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="rms_norm_eps", ge=0, le=1)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("OrionForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
