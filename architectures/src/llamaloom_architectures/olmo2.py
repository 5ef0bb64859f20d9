"""OLMo 2 and 3: a norm after each half, and one over all of a token's queries and keys."""

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_windows = True

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)


class Attention(nn.SelfAttention):
    def __init__(self, c: nn.DecoderConfig, rope: nn.Rope) -> None:
        super().__init__(c, rope)
        self.attn_q_norm, self.attn_k_norm = (
            c.norm(self.attn_q.outputs),
            c.norm(self.attn_k.outputs),
        )

    def normalize(self, q: nn.Tensor, k: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        size = self.attention.head_size
        q, k = super().normalize(q.join_heads(), k.join_heads())
        return q.split_heads(size), k.split_heads(size)


class Block(nn.Module):
    def __init__(self, c: nn.DecoderConfig, mixer: nn.SelfAttention) -> None:
        self.mixer, self.post_attention_norm = mixer, c.norm()
        self.mlp, self.post_ffw_norm = nn.GatedMLP(c), c.norm()

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        x = x + self.post_attention_norm(self.mixer(x, positions))
        return x + self.post_ffw_norm(self.mlp(x))


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = nn.PlainRope(c, base=c.rope_base)

    def block(self, c: Config) -> Block:
        return Block(c, Attention(c, self.window_rope if c.own_window else self.rope_freqs))
