"""Llama 1 to 3 and the many models of their shape: Mistral, Mixtral, SmolLM, TinyLlama, Yi."""

from llamaloom import nn


class Model(nn.Decoder):
    config_type = nn.MixtureConfig
    interleaved = True
    hf_classes = ("LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM")

    def block(self, c: nn.MixtureConfig) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.feed_forward(c))

    def usual_hf_name(self, stored: str) -> str | None:
        for old, new in (
            ("block_sparse_moe", "mlp"),
            ("w1", "gate_proj"),
            ("w2", "down_proj"),
            ("w3", "up_proj"),
        ):
            stored = stored.replace(f".{old}.", f".{new}.")
        return super().usual_hf_name(stored)
