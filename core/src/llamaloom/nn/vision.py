"""The base of vision encoders, which llama.cpp keeps in mmproj files, and their operations."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from ..errors import InputError, UnsupportedError
from .config import Config, key
from .model import Inputs, Model
from .module import Module
from .tensor import Operation, Tensor, Weight, ggml, require, view

if TYPE_CHECKING:
    from PIL.Image import Image

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
_FILTERS = get_args(Filter)  # In Pillow's order.
_Level = Annotated[float, Field(ge=-256, le=256)]
_Spread = Annotated[float, Field(gt=0)]
_SMALL_SIDE, _HUGE_SIDE = 64, 1 << 15  # Pixels.

pixel_input = Operation("pixels", lambda shape: shape)
array_input = Operation("constant", lambda array: array.shape, constant=True)
take_rows = Operation("take", lambda x, rows: (*rows.shape, x.shape[1]))
full_attention = Operation("attend_to_all", lambda q, *_: (q.shape[0], math.prod(q.shape[1:])))


@dataclass(frozen=True)
class Tile:
    """A part of an image that is encoded by itself, and the grid of embeddings that it gives."""

    rows: int
    columns: int

    def positions(self, first: int, number: int) -> NDArray[np.intp]:
        """Its tokens' places on M-RoPE's four axes, if its encoder is `spatial`.

        `first` is the position that a text would have, and `number` counts the tiles before it.
        The text after it goes on from the highest place. The axes are time, row, column and time.
        """
        row, column = np.indices((self.rows, self.columns)).reshape(2, -1)
        return np.asarray(first + np.stack([0 * row, row, column, 0 * row], axis=1))


class ImageConfig(Config):
    """The config of a vision encoder.

    Keys are without `clip.vision.`, or without `clip.` if they start with `use_`. `hf_settings` is
    given a checkpoint's `vision_config`, with all of its config.json under "whole" and the settings
    of its image processor under "processor". Under "token_id" is a function of a token's text.
    """

    vocab_size: int = Field(0, exclude=True)
    context_length: int = Field(0, exclude=True)
    output_width: int = key("projection_dim", gt=0, le=1 << 24)
    """The language model's width."""
    image_size: int = key("image_size", hf="image_size", gt=0, le=4096)
    patch_size: int = key("patch_size", hf="patch_size", gt=0, le=256)
    mean: list[_Level] = key("image_mean", min_length=3, max_length=3)
    std: list[_Spread] = key("image_std", min_length=3, max_length=3)
    filter: Filter = key("image_resize_algo", default="bicubic")

    @model_validator(mode="after")
    def _check_patches(self) -> "ImageConfig":
        if self.patch_size > self.image_size:
            raise ValueError(f"{self.image_size} pixels hold no patch of {self.patch_size}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        whole, processor = hf_config["whole"], hf_config["processor"]
        for step in "do_resize", "do_rescale", "do_normalize":
            if processor.get(step) is False:
                raise UnsupportedError(f"An image processor without {step} is not supported.")
        if not math.isclose(factor := processor.get("rescale_factor", 1 / 255), 1 / 255):
            raise UnsupportedError(f"rescale_factor {factor} is not supported.")
        settings = super().hf_settings(hf_config) | {"output_width": whole["hidden_size"]}
        for name in "mean", "std":
            settings[name] = np.broadcast_to(processor[f"image_{name}"], 3).astype(float).tolist()
        if processor.get("resample") is not None:
            settings["filter"] = _FILTERS[processor["resample"]]
        return settings


class ImageEncoder(Model):
    """The base of vision encoders, which turn images into a language model's embeddings.

    Its plugin is named `clip-` and then the projector type, with `-` for `_`.
    """

    config_type: ClassVar[type[Any]] = ImageConfig
    projector_type: ClassVar[str]
    placeholders: ClassVar[tuple[str, ...]]
    """What the family's chat templates write for an image, and `lay_out` replaces."""
    bidirectional = False
    """Whether a tile's tokens all see each other in the language model."""
    spatial: ClassVar[bool] = False
    """Whether their positions there are their rows and columns (M-RoPE)."""
    hf_text_defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for settings that a checkpoint's `text_config` leaves out."""
    hf_processor_defaults: ClassVar[Mapping[str, Any]] = {}
    """The settings of the image processor, in a family whose checkpoints may have none."""
    pad_token: ClassVar[int | None] = None
    """The token id that the language model must get for an image's tokens, if that matters."""
    depth = 1
    """The embeddings of each token. Those after the first are for the model's first layers."""

    @property
    @abc.abstractmethod
    def most_tokens(self) -> int:
        """The most tokens of one tile."""

    @abc.abstractmethod
    def lay_out(self, width: int, height: int) -> list[str | Tile]:
        """The texts and tiles that stand for an image of this size in a prompt."""

    @abc.abstractmethod
    def cut(self, image: "Image") -> "list[Image]":
        """The pixels of each of its tiles."""

    @abc.abstractmethod
    def embed(self, pixels: Tensor) -> Tensor:
        """A tile's normalized (rows, columns, 3 * patch_size ** 2) patches to its tokens' rows."""

    def embed_tile(self, pixels: Tensor, tile: Tile) -> Tensor:
        """Override this if the pixels do not tell which tokens their tile has."""
        return self.embed(pixels)

    def largest_tile(self) -> tuple[Tile, tuple[int, int]]:
        """The tile that takes the most memory, and its rows and columns of patches.

        By default it is a huge square image's first. Cutting a small one tells a token's patches.
        """
        from PIL import Image

        small, large = (
            next(part for part in self.lay_out(side, side) if isinstance(part, Tile))
            for side in (_SMALL_SIDE, _HUGE_SIDE)
        )
        sample = self.cut(Image.new("RGB", (_SMALL_SIDE, _SMALL_SIDE)))[0]
        rows = sample.height // self.config.patch_size * large.rows // small.rows
        columns = sample.width // self.config.patch_size * large.columns // small.columns
        return large, (rows, columns)

    def limit_tokens(self, least: int, most: int) -> None:
        """Bound an image's tokens, in a family whose tiles vary in size. 0 sets no bound."""
        raise UnsupportedError(
            f"The tokens of an image cannot be chosen with a projector of the type "
            f"{self.projector_type}. Leave out --image-min-tokens and --image-max-tokens."
        )

    def resize(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), _FILTERS.index(self.config.filter))

    def __call__(self, batch: Inputs) -> Tensor:
        raise InputError("A vision encoder reads no tokens. Pass it with --mmproj, beside a model.")


class ImageEntry(Module):
    """Where images replace their tokens' embeddings, in a model that needs them before block 0."""

    def __call__(self, x: Tensor) -> Tensor:
        return x


class Scalar(Weight):
    """A weight of one F32 number, which a forward pass gets as its `value`."""

    def __init__(self, *, optional: bool = False) -> None:
        super().__init__(1, optional=optional)
        self.value = math.nan
        """Loading sets it."""


class PatchEmbedding(Module):
    """A ViT's patch embedding: a strided convolution. All `frames` see the same image."""

    def __init__(self, patch_size: int, width: int, *, frames: int = 1) -> None:
        shape = width, 3, patch_size, patch_size
        self._frames = tuple(Weight(*shape, exact=True) for _ in range(frames))
        self.weight = self._frames[0]
        vars(self).update({f"weight.{n}": self._frames[n] for n in range(1, frames)})
        self.bias: Weight | None = Weight(width, optional=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        width, *patch = self.weight.shape
        require(pixels.shape[2:] == (math.prod(patch),), f"patches of {patch}", pixels)
        summed: Tensor = self.weight * 1
        for frame in self._frames[1:]:
            summed = summed + frame
        kernel = view(summed, (width, pixels.shape[2]))
        x = ggml("mul_mat", kernel, view(pixels, (math.prod(pixels.shape[:2]), pixels.shape[2])))
        return x + self.bias if self.bias else x


class TransposedLinear(Module):
    """A linear layer whose weight is stored as (inputs, outputs): x @ weight."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = Weight(inputs, outputs, exact=True)

    def __call__(self, x: Tensor) -> Tensor:
        inputs = self.weight.shape[0]
        require(x.shape[1:] == (inputs,), f"a linear layer of {inputs} inputs", x)
        return x @ self.weight


def constant(values: ArrayLike) -> Tensor:
    """An array as a tensor. In a vision encoder it may follow from the size of a tile."""
    return array_input(np.ascontiguousarray(values, np.float32))


def table(weight: Weight) -> Tensor:
    """An exact weight as rows."""
    require(len(weight.shape) <= 2, "a weight that is no table", weight)
    return weight.reshape(-1, weight.shape[-1])


def take(x: Tensor, rows: ArrayLike) -> Tensor:
    """x[rows], where the numbers have one axis or two."""
    numbers = np.ascontiguousarray(rows, np.int32)
    fits = len(x.shape) == 2 and numbers.ndim <= 2 and numbers.size > 0
    require(fits and 0 <= numbers.min() <= numbers.max() < x.shape[0], "this choice of rows", x)
    return take_rows(x, numbers)


def stack(first: Tensor, second: Tensor) -> Tensor:
    """The rows of one, and then of the other."""
    require(len(first.shape) == 2 and first.shape[1:] == second.shape[1:], "a stack", first, second)
    return ggml("concat", first, second, 1)


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, windows: Sequence[int] = ()) -> Tensor:
    """Bidirectional attention with no KV cache, from (tokens, heads, size) to (tokens, width).

    `windows` are the lengths of consecutive runs of tokens, each of which sees only itself.
    Neighbours of one length are computed together, so sort them by length.
    """
    require(len(q.shape) == 3 and q.shape == k.shape == v.shape, "attention", q, k, v)
    lengths = tuple(map(int, windows)) or q.shape[:1]
    require(min(lengths) > 0 and sum(lengths) == q.shape[0], "attention in these windows", q)
    return full_attention(q, k, v, lengths)
