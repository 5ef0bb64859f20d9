"""The vision transformer that image encoders share."""

import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

Rotation = Callable[[nn.Tensor], nn.Tensor]
_TOWER = re.compile(r"(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.|visual\.)")
_PROJECTOR = re.compile(r"(model\.)?(connector|multi_modal_projector)\.")

NAMES: nn.Names = {
    "v.patch_embd": "tower.embeddings.patch_embedding",
    "v.position_embd": "tower.embeddings.position_embedding",
    **nn.by_layer(
        "tower.encoder.layers.{}.",
        ours="v.blk.{}.",
        ln1="layer_norm1",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_out="self_attn.out_proj",
        ln2="layer_norm2",
        ffn_up="mlp.fc1",
        ffn_down="mlp.fc2",
    ),
    "v.post_ln": "tower.post_layernorm",
}
"""Those of CLIP and SigLIP."""


class Config(nn.ImageConfig):
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_act": ("gelu_pytorch_tanh", "quick_gelu")
    }

    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size", gt=0, le=1 << 24)
    heads: int = nn.key("attention.head_count", hf=("num_attention_heads", "num_heads"), gt=0)
    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="layer_norm_eps", ge=0, le=1)
    use_gelu: bool = nn.key("use_gelu", default=False)
    use_silu: bool = nn.key("use_silu", default=False)
    merge: int = nn.key("projector.scale_factor", default=1, gt=0, le=64)
    """A token is made of a square of patches with this side."""
    swapped: bool = nn.key("swapped", default=False, exclude=True)
    """Older files have `ffn_up` and `ffn_down` under each other's names."""

    @model_validator(mode="after")
    def _check_sizes(self) -> "Config":
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}")
        if self.side % self.merge:
            raise ValueError(f"a side of {self.side} patches cannot be merged by {self.merge}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {
            "use_gelu": hf_config["hidden_act"] != "quick_gelu"
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        up, norm = shapes.get("v.blk.0.ffn_up.weight", ()), shapes.get("v.blk.0.ln2.weight", ())
        return {"swapped": len(up) == 2 and up[1:] != norm}

    @property
    def side(self) -> int:
        """The patches along the table of positions."""
        return self.image_size // self.patch_size

    def norm(self, width: int = 0) -> nn.LayerNorm:
        return nn.LayerNorm(width or self.width, self.epsilon)


class Group(nn.Module):
    """Modules whose names in a file are not Python's."""

    def __init__(self, members: Mapping[str, nn.Module]) -> None:
        vars(self).update(members)

    def __getitem__(self, name: str) -> Callable[[nn.Tensor], nn.Tensor]:
        member: Callable[[nn.Tensor], nn.Tensor] = vars(self)[name]
        return member


class Positions(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        self.weight = nn.Weight(count, width, exact=True)

    def __call__(self) -> nn.Tensor:
        return nn.table(self.weight)


class Block(nn.Module):
    def __init__(self, c: Config, *, stacked: bool) -> None:
        self.ln1 = c.norm()
        self.attn_q, self.attn_k, self.attn_v = (nn.Linear(c.width, c.width) for _ in range(3))
        if stacked:
            self.attn_qkv = nn.Stacked(self.attn_q, self.attn_k, self.attn_v)
        self.attn_out = nn.Linear(c.width, c.width)
        self.ln2 = c.norm()
        self._mlp = nn.Linear(c.width, c.hidden_width), nn.Linear(c.hidden_width, c.width)
        self.ffn_up, self.ffn_down = self._mlp[::-1] if c.swapped else self._mlp
        self._activation = nn.gelu_tanh if c.use_gelu else nn.silu if c.use_silu else quick_gelu
        self._head_size = c.width // c.heads

    def __call__(self, x: nn.Tensor, rotate: Rotation = lambda heads: heads) -> nn.Tensor:
        projections = nn.project(self.ln1(x), self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (one.split_heads(self._head_size) for one in projections)
        x = x + self.attn_out(nn.attend_to_all(rotate(q), rotate(k), v))
        up, down = self._mlp
        return x + down(self._activation(up(self.ln2(x))))


class Tower(nn.Module):
    """Patches with learned positions, and the blocks."""

    def __init__(
        self, c: Config, *, positions: int = 0, frames: int = 1, stacked: bool = False
    ) -> None:
        self.patch_embd = nn.PatchEmbedding(c.patch_size, c.width, frames=frames)
        self.position_embd = Positions(positions or c.side**2, c.width)
        self.blk = [Block(c, stacked=stacked) for _ in range(c.layers)]


class SigLIP(Tower):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.post_ln = c.norm()

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        x = self.patch_embd(pixels) + self.position_embd()
        for block in self.blk:
            x = block(x)
        return self.post_ln(x)


class Encoder(nn.ImageEncoder):
    """By default its tiles are all one square."""

    @property
    def tile(self) -> nn.Tile:
        side = self.config.side // self.config.merge
        return nn.Tile(side, side)

    @property
    def most_tokens(self) -> int:
        return self.tile.rows * self.tile.columns

    def squares(self, x: nn.Tensor, pixels: nn.Tensor) -> nn.Tensor:
        """The patches of each token, as (tokens, merge ** 2, width)."""
        (rows, columns, _), side = pixels.shape, self.config.merge
        numbers = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
        return nn.take(x, numbers.swapaxes(1, 2).reshape(-1, side * side))

    def usual_hf_name(self, stored: str) -> str | None:
        if tower := _TOWER.match(stored):
            name = stored[tower.end() :]
            return None if name.startswith("head.") else f"tower.{name}"
        projector = _PROJECTOR.match(stored)
        return f"projector.{stored[projector.end() :]}" if projector else None


def quick_gelu(x: nn.Tensor) -> nn.Tensor:
    """x * sigmoid(1.702 * x)."""
    return nn.silu(x * 1.702) * (1 / 1.702)
