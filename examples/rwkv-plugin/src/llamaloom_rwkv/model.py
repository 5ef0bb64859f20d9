"""RWKV-4: a decaying average in place of attention. llama.cpp has no such architecture."""

from typing import Any, ClassVar

from llamaloom import nn

from .layers import WKV, TokenShift


class Config(nn.Config):
    context_length: int = nn.key("context_length", hf="context_length", gt=0, lt=1 << 31)
    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size", gt=0, le=1 << 24)
    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="layer_norm_epsilon", ge=0, le=1)

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.width, self.epsilon)


def lerp(x: nn.Tensor, before: nn.Tensor, share: nn.Weight) -> nn.Tensor:
    return share * x + (1 - share) * before


class TimeMix(nn.Module):
    def __init__(self, c: Config) -> None:
        self.shift, self.wkv = TokenShift(c.width), WKV(c.width)
        self.mix_key, self.mix_value, self.mix_receptance = (nn.Weight(c.width) for _ in range(3))
        self.key, self.value, self.receptance, self.output = (
            nn.Linear(c.width, c.width) for _ in range(4)
        )

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        before = self.shift(x)
        k, v = self.key(lerp(x, before, self.mix_key)), self.value(lerp(x, before, self.mix_value))
        gate = nn.sigmoid(self.receptance(lerp(x, before, self.mix_receptance)))
        return self.output(gate * self.wkv(k, v))


class ChannelMix(nn.Module):
    def __init__(self, c: Config) -> None:
        self.shift = TokenShift(c.width)
        self.mix_key, self.mix_receptance = nn.Weight(c.width), nn.Weight(c.width)
        self.key = nn.Linear(c.width, c.hidden_width)
        self.value = nn.Linear(c.hidden_width, c.width)
        self.receptance = nn.Linear(c.width, c.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        before = self.shift(x)
        hidden = nn.relu(self.key(lerp(x, before, self.mix_key))) ** 2
        gate = nn.sigmoid(self.receptance(lerp(x, before, self.mix_receptance)))
        return gate * self.value(hidden)


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self.attn_norm, self.time = c.norm(), TimeMix(c)
        self.ffn_norm, self.channel = c.norm(), ChannelMix(c)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        x = x + self.time(self.attn_norm(x))
        return x + self.channel(self.ffn_norm(x))


def names(ours: str, theirs: str, mixed: list[str], *plain: str) -> nn.Names:
    """A checkpoint has each mixing weight as (1, 1, width)."""
    shares = {f"mix_{n}": nn.Source(f"time_mix_{n}", lambda values, _: values[0, 0]) for n in mixed}
    same = {name: name for name in (*mixed, *plain)}
    return nn.by_layer(f"rwkv.blocks.{{}}.{theirs}.", ours=f"blk.{{}}.{ours}.", **shares, **same)


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    hf_classes = ("RwkvForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "rwkv.embeddings",
        "token_embd_norm": "rwkv.blocks.0.pre_ln",
        **nn.by_layer("rwkv.blocks.{}.", attn_norm="ln1", ffn_norm="ln2"),
        **names(
            "time",
            "attention",
            ["key", "value", "receptance"],
            "output",
            "time_decay",
            "time_first",
        ),
        **names("channel", "feed_forward", ["key", "receptance"], "value"),
        "output_norm": "rwkv.ln_out",
        "output": "head",
    }

    def begin(self, c: Config) -> None:
        self.token_embd_norm = c.norm()

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return self.token_embd_norm(super().embed(batch))

    def block(self, c: Config) -> Block:
        return Block(c)
