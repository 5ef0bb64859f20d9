"""Qwen 1.5 to 2.5."""

from llamaloom import nn


class Model(nn.Decoder):
    hf_classes = ("Qwen2ForCausalLM", "Qwen2Model")

    def block(self, c: nn.DecoderConfig) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
