"""Qwen3: a dense decoder that normalizes each head's queries and keys."""

from llamaloom import nn


class Block(nn.Module):
    def __init__(self, c: nn.DecoderConfig) -> None:
        self.head_size = c.head_size
        self.attn_norm = nn.RMSNorm(c.width, c.epsilon)
        self.attn_q = nn.Linear(c.width, c.heads * c.head_size)
        self.attn_k = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attn_v = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attn_q_norm = nn.RMSNorm(c.head_size, c.epsilon)
        self.attn_k_norm = nn.RMSNorm(c.head_size, c.epsilon)
        self.attention = nn.Attention(c.heads, c.kv_heads, c.head_size)
        self.attn_output = nn.Linear(c.heads * c.head_size, c.width)
        self.ffn_norm = nn.RMSNorm(c.width, c.epsilon)
        self.ffn_gate = nn.Linear(c.width, c.hidden_width)
        self.ffn_up = nn.Linear(c.width, c.hidden_width)
        self.ffn_down = nn.Linear(c.hidden_width, c.width)

    def __call__(self, x: nn.Tensor, rope: nn.Rope, positions: nn.Tensor) -> nn.Tensor:
        qkv = nn.project(self.attn_norm(x), self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (part.split_heads(self.head_size) for part in qkv)
        q = rope(self.attn_q_norm(q), positions)
        k = rope(self.attn_k_norm(k), positions)
        x = x + self.attn_output(self.attention(q, k, v))
        return x + nn.gated_mlp(self.ffn_norm(x), self.ffn_gate, self.ffn_up, self.ffn_down)


class Model(nn.Model):
    config_type = nn.DecoderConfig
    hf_classes = ("Qwen3ForCausalLM",)

    def __init__(self, c: nn.DecoderConfig) -> None:
        super().__init__(c)
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.rope_freqs = nn.Rope(c)
        self.blk = [Block(c) for _ in range(c.layers)]
        self.output_norm = nn.RMSNorm(c.width, c.epsilon)
        self.output = nn.Linear(c.width, c.vocab_size, tied_to=self.token_embd)

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        x = self.token_embd(batch.tokens)
        for block in self.blk:
            x = block(x, self.rope_freqs, batch.positions)
        return self.output(self.output_norm(x))
