"""The vision transformer that image encoders share."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

Rotation = Callable[[nn.Tensor], nn.Tensor]
Shares = NDArray[np.floating]
"""(new, old): how much each old place along one axis counts for each new one."""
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
    gated: ClassVar[bool] = False
    """Whether the MLP has a gate."""
    head_norms: ClassVar[bool] = False
    """Whether a file may have norms for each head's queries and keys."""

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
            "use_gelu": hf_config["hidden_act"] == "gelu_pytorch_tanh",
            **({"use_silu": True} if hf_config["hidden_act"] == "silu" else {}),
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        up, norm = shapes.get("v.blk.0.ffn_up.weight", ()), shapes.get("v.blk.0.ln2.weight", ())
        return {"swapped": len(up) == 2 and up[1:] != norm}

    @property
    def side(self) -> int:
        """The patches along the table of positions."""
        return self.image_size // self.patch_size

    def norm(self, width: int = 0) -> nn.LayerNorm | nn.RMSNorm:
        return nn.LayerNorm(width or self.width, self.epsilon)

    def activation(self) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.gelu_tanh if self.use_gelu else nn.silu if self.use_silu else quick_gelu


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
        self._head_size = c.width // c.heads
        self.attn_q_norm, self.attn_k_norm = (
            nn.optional(c.norm(self._head_size)) if c.head_norms else None for _ in range(2)
        )
        self.attn_out = nn.Linear(c.width, c.width)
        self.ln2 = c.norm()
        self.ffn_gate = nn.Linear(c.width, c.hidden_width) if c.gated else None
        self._mlp = nn.Linear(c.width, c.hidden_width), nn.Linear(c.hidden_width, c.width)
        self.ffn_up, self.ffn_down = self._mlp[::-1] if c.swapped else self._mlp
        self._activation = c.activation()

    def __call__(
        self, x: nn.Tensor, rotate: Rotation = lambda heads: heads, windows: Sequence[int] = ()
    ) -> nn.Tensor:
        projections = nn.project(self.ln1(x), self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (one.split_heads(self._head_size) for one in projections)
        q = self.attn_q_norm(q) if self.attn_q_norm else q
        k = self.attn_k_norm(k) if self.attn_k_norm else k
        x = x + self.attn_out(nn.attend_to_all(rotate(q), rotate(k), v, windows))
        return x + self.mlp(self.ln2(x))

    def mlp(self, x: nn.Tensor) -> nn.Tensor:
        (up, down), activation = self._mlp, self._activation
        if not self.ffn_gate:
            return down(activation(up(x)))
        gating: nn.Gating = "silu" if activation is nn.silu else lambda a, b: activation(a) * b
        return nn.gated_mlp(x, self.ffn_gate, up, down, gating)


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


def rotation(angles: NDArray[np.floating]) -> Rotation:
    """RoPE by these (patches, pairs) angles. A pair is the values i and i + pairs of a head.

    With (patches, parts, pairs), that holds within each of a head's equal parts.
    """
    patches, pairs = len(angles), angles.shape[-1]
    angles = angles.reshape(patches, 1, -1, pairs)
    cosines = nn.constant(np.concatenate([np.cos(angles)] * 2, axis=3))
    sines = nn.constant(np.concatenate([-np.sin(angles), np.sin(angles)], axis=3))

    def rotate(heads: nn.Tensor) -> nn.Tensor:
        x = heads.reshape(*heads.shape[:2], -1, 2 * pairs)
        return (x * cosines + nn.join(*x.split(pairs, pairs)[::-1]) * sines).reshape(*heads.shape)

    return rotate


def resampled(table: nn.Tensor, down: Shares, across: Shares) -> nn.Tensor:
    """A grid of position embeddings, one to a row, interpolated to another grid."""
    (rows, side), width = down.shape, table.shape[1]
    taller = (nn.constant(down) @ table.reshape(side, -1)).reshape(rows, -1, width)
    return (nn.constant(np.broadcast_to(across, (rows, *across.shape))) @ taller).reshape(-1, width)


def tiles(image: "Image", size: int) -> "list[Image]":
    """Its squares of this size, row by row."""
    corners = [(x, y) for y in range(0, image.height, size) for x in range(0, image.width, size)]
    return [image.crop((x, y, x + size, y + size)) for x, y in corners]


def by_colour(values: nn.Values, c: nn.ImageConfig) -> nn.Values:
    """A last axis of a patch's pixels, each with its colours, as (colour, row, column)."""
    return np.moveaxis(values.reshape(*values.shape[:-1], c.patch_size, c.patch_size, 3), -1, -3)


def require_settings(given: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    """Refuse a checkpoint's settings that GGUF has no key for, unless they are usual or absent."""
    for name, value in usual.items():
        if given.get(name, value) != value:
            raise UnsupportedError(f"{name} {given[name]!r} is not supported.")


def quick_gelu(x: nn.Tensor) -> nn.Tensor:
    """x * sigmoid(1.702 * x)."""
    return nn.silu(x * 1.702) * (1 / 1.702)
