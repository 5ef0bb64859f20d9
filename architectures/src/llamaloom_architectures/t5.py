"""T5, Flan-T5 and mT5: an encoder reads the prompt, and a decoder writes the answer."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from llamaloom import nn

_FARTHEST = 128
Text = Literal["source", "target"] | None
"""Which text a stack reads. An encoder with no decoder has only one."""


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"n_positions": 512, "decoder_start_token_id": 0}
    hf_requires: ClassVar = {
        "feed_forward_proj": ("relu", "gated-gelu"),
        "relative_attention_max_distance": (_FARTHEST,),
    }

    hidden_width: int = nn.key("feed_forward_length", hf="d_ff", gt=0, le=1 << 24)
    head_size: int = nn.key("attention.key_length", hf="d_kv", default=0, ge=0, le=4096)
    epsilon: float = nn.key("attention.layer_norm_rms_epsilon", hf="layer_norm_epsilon", ge=0, le=1)
    decoder_layers: int = nn.key(
        "decoder_block_count", hf="num_decoder_layers", default=0, ge=0, le=1024
    )
    buckets: int = nn.key(
        "attention.relative_buckets_count", hf="relative_attention_num_buckets", ge=4, le=128
    )
    start: int = nn.key("decoder_start_token_id", hf="decoder_start_token_id", default=0, ge=0)
    logit_scale: float = nn.key("logit_scale", default=0.0)
    """By default it is 1 / sqrt(width) if the output is tied, and otherwise 1."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        scaled = hf_config.get("scale_decoder_outputs", hf_config.get("tie_word_embeddings", True))
        scaled = scaled and hf_config.get("model_type") != "mt5"
        return super().hf_settings(hf_config) | {
            "logit_scale": hf_config["d_model"] ** -0.5 if scaled else 1.0
        }


class Block(nn.Module):
    """The first of a stack has the bias that all use."""

    def __init__(self, c: Config, bias: nn.RelativeBias, *, first: bool, sees: Text) -> None:
        decodes = sees == "target"
        self.attn_norm, self.attn_rel_b = c.norm(), bias if first else None
        self.attn_q, self.attn_k, self.attn_v, self.attn_o = _projections(c)
        sizes = c.heads, c.heads, c.head_size
        self.attention = nn.Attention(*sizes, scale=1.0, causal=decodes, bias=bias, sees=sees)
        self.cross = (
            nn.Attention(*sizes, scale=1.0, causal=False, sees="source") if decodes else None
        )
        if decodes:
            self.cross_attn_norm = c.norm()
            self.cross_attn_q, self.cross_attn_k, self.cross_attn_v, self.cross_attn_o = (
                _projections(c)
            )
        self.ffn_norm, self.ffn_gate = c.norm(), nn.optional(nn.Linear(c.width, c.hidden_width))
        self.ffn_up, self.ffn_down = (
            nn.Linear(c.width, c.hidden_width),
            nn.Linear(c.hidden_width, c.width),
        )

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.attn_o(
            self.attention(*self._heads(self.attn_norm(x), self.attn_q, self.attn_k, self.attn_v))
        )
        if self.cross:
            [q] = self._heads(self.cross_attn_norm(x), self.cross_attn_q)
            x = x + self.cross_attn_o(self.cross.attend(q, None))
        normed = self.ffn_norm(x)
        if self.ffn_gate:
            return x + nn.gated_mlp(normed, self.ffn_gate, self.ffn_up, self.ffn_down, "gelu_tanh")
        return x + self.ffn_down(nn.relu(self.ffn_up(normed)))

    def remember(self, source: nn.Tensor) -> nn.Tensor:
        assert self.cross
        return self.cross.remember(*self._heads(source, self.cross_attn_k, self.cross_attn_v))

    def _heads(self, x: nn.Tensor, *layers: nn.Linear) -> list[nn.Tensor]:
        return [part.split_heads(self.attention.head_size) for part in nn.project(x, *layers)]


def _projections(c: Config) -> list[nn.Linear]:
    inner = c.heads * c.head_size
    return [*(nn.Linear(c.width, inner) for _ in "qkv"), nn.Linear(inner, c.width)]


class Stack(nn.Module):
    def __init__(self, c: Config, layers: int, *, sees: Text) -> None:
        bias = nn.RelativeBias(c.buckets, c.heads, farthest=_FARTHEST, both_ways=sees != "target")
        self.blk = [Block(c, bias, first=not n, sees=sees) for n in range(layers)]
        self.output_norm = c.norm()

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        for block in self.blk:
            x = block(x)
        return self.output_norm(x)


def _names(stack: str, last: int) -> nn.Names:
    return {
        **nn.by_layer(
            stack + ".block.{}.layer.",
            ours=stack[:3] + ".blk.{}.",
            attn_norm="0.layer_norm",
            attn_rel_b="0.SelfAttention.relative_attention_bias",
            **{f"attn_{part}": f"0.SelfAttention.{part}" for part in "qkvo"},
            cross_attn_norm="1.layer_norm",
            **{f"cross_attn_{part}": f"1.EncDecAttention.{part}" for part in "qkvo"},
            ffn_norm=f"{last}.layer_norm",
            ffn_gate=f"{last}.DenseReluDense.wi_0",
            ffn_up=(f"{last}.DenseReluDense.wi", f"{last}.DenseReluDense.wi_1"),
            ffn_down=f"{last}.DenseReluDense.wo",
        ),
        stack[:3] + ".output_norm": stack + ".final_layer_norm",
    }


class Model(nn.Model):
    config_type = Config
    hf_classes = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration")
    hf_names: ClassVar = {
        "token_embd": "shared",
        **_names("encoder", 1),
        **_names("decoder", 2),
        "output": "lm_head",
    }
    spare = ("dec.blk.0.cross_attn_rel_b.",)

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.start_token = c.start
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.enc = Stack(c, c.layers, sees="source")
        self.dec = Stack(c, c.decoder_layers or c.layers, sees="target")
        self.output = nn.Linear(c.width, c.vocab_size, tied_to=self.token_embd)

    def encode(self, batch: nn.Inputs) -> list[nn.Tensor]:
        source = self.enc(self.token_embd(batch.tokens))
        return [block.remember(source) for block in self.dec.blk]

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        tied = self.output.weight.name == self.token_embd.weight.name
        scale: float = self.config.logit_scale or (self.config.width**-0.5 if tied else 1)
        return self.output(self.dec(self.token_embd(batch.tokens))) * scale

    def usual_hf_name(self, stored: str) -> str | None:
        idle = stored.endswith(
            ("embed_tokens.weight", "EncDecAttention.relative_attention_bias.weight")
        )
        return None if idle else stored
