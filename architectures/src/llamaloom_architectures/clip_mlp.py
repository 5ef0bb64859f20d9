"""LLaVA 1.5: the middle square of the image through most of CLIP, and then an MLP."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image


class Config(_vit.Config):
    """`layers` are those that run. A checkpoint has further ones, and some files do."""

    hf_defaults: ClassVar = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    hf_requires: ClassVar = {**_vit.Config.hf_requires, "model_type": ("clip_vision_model",)}

    # Without this key, llama.cpp runs one layer fewer than a file's block_count.
    read_after: list[int] = nn.key("feature_layer", default=[])
    fitting: str = nn.key("image_aspect_ratio", default="square")
    grids: list[int] = nn.key("image_grid_pinpoints", default=[])

    @model_validator(mode="after")
    def _check_version(self) -> "Config":
        if any(self.grids) or self.read_after not in ([], [self.layers]) or self.merge > 1:
            raise ValueError("grids of tiles and features of several layers are not supported")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        whole, processor, size = hf_config["whole"], hf_config["processor"], hf_config["image_size"]
        usual = {"projector_hidden_act": "gelu", "vision_feature_select_strategy": "default"}
        for name, value in usual.items():
            if whole.get(name, value) != value:
                raise UnsupportedError(f"{name} {whole[name]!r} is not supported.")
        if not isinstance(layer := whole.get("vision_feature_layer", -2), int):
            raise UnsupportedError("Features of several layers are not supported.")
        given = [processor["size"], processor["crop_size"]]
        sizes = {n for one in given for n in (one.values() if isinstance(one, dict) else [one])}
        if sizes - {None} != {size} or processor.get("do_center_crop") is False:
            raise UnsupportedError("Only a crop of image_size from the middle is supported.")
        layers = layer % (settings["layers"] + 1)
        fitting = "pad" if processor.get("do_pad") else "square"
        return settings | {"layers": layers, "read_after": [layers], "fitting": fitting}

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        # Older files have the width of CLIP's own projection there.
        width = {"projection_dim": shape[0]} if (shape := shapes.get("mm.2.weight")) else {}
        return super().shape_settings(shapes) | width


class CLIP(_vit.Tower):
    def __init__(self, c: Config) -> None:
        super().__init__(c, positions=1 + c.side**2)
        self.class_embd = nn.Weight(c.width)
        self.pre_ln = c.norm()

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        x = nn.stack(nn.table(self.class_embd), self.patch_embd(pixels))
        x = self.pre_ln(x + self.position_embd())
        for block in self.blk:
            x = block(x)
        return nn.take(x, range(1, x.shape[0]))


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "mlp"
    placeholders = ("<image>",)
    hf_classes = ("LlavaForConditionalGeneration",)
    hf_names: ClassVar = {
        **_vit.NAMES,
        "v.class_embd": "tower.embeddings.class_embedding",
        "v.pre_ln": "tower.pre_layrnorm",
        "mm.{}": "projector.{}",
    }
    hf_text_defaults: ClassVar = {
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32,
        "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    }  # fmt: skip

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        width = c.output_width
        self.v = CLIP(c)
        self.mm = _vit.Group({"0": nn.Linear(c.width, width), "2": nn.Linear(width, width)})
        self.spare = (f"v.blk.{c.layers}.",)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        return self.mm["2"](nn.gelu(self.mm["0"](self.v(pixels))))

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return [self.tile]

    def cut(self, image: "Image") -> "list[Image]":
        size = self.config.image_size
        if self.config.fitting == "pad":
            return [self._padded(image)]
        width, height = (int(size * side / min(image.size)) for side in image.size)
        x, y = (width - size) // 2, (height - size) // 2
        return [self.resize(image, width, height).crop((x, y, x + size, y + size))]

    def _padded(self, image: "Image") -> "Image":
        from PIL import Image

        # A long image's square would be vast.
        image = image.reduce(-(-max(image.size) // 8192))
        side, size = max(image.size), self.config.image_size
        square = Image.new("RGB", (side, side), tuple(int(255 * one) for one in self.config.mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return self.resize(square, size, size)

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored) or ""
        layer = re.match(r"tower\.encoder\.layers\.(\d+)\.", name)
        if "post_layernorm" in name or (layer and int(layer[1]) >= self.config.layers):
            return None
        return name.replace("linear_1", "0").replace("linear_2", "2") or None
