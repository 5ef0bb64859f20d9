"""Qwen2.5-VL: Qwen2-VL with RMSNorm and SwiGLU, and attention within windows in most layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _native, _vit, clip_qwen2vl_merger


class Config(_native.Config):
    gated = True
    hf_requires: ClassVar = {**_native.Config.hf_requires, "hidden_act": ("silu",)}
    hf_defaults: ClassVar = clip_qwen2vl_merger.DEFAULTS | {
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    period: int = nn.key("n_wa_pattern", ge=0)
    """Every Nth layer sees the whole image. With 0, all do."""
    window: int = nn.key("window_size", hf="window_size", default=112, gt=0, le=1 << 16)
    """In pixels."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        layers = hf_config["depth"]
        full = sorted(layer for layer in hf_config["fullatt_block_indexes"] if 0 <= layer < layers)
        period = min(full, default=layers) + 1
        if full != list(range(period - 1, min(layers, 1024), period)):
            raise UnsupportedError(f"fullatt_block_indexes {full} are not every Nth layer.")
        return super().hf_settings(hf_config) | {"period": period}

    def norm(self, width: int = 0) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.width, self.epsilon)


class Model(clip_qwen2vl_merger.Model):
    config_type = Config
    projector_type = "qwen2.5vl_merger"
    hf_classes = ("Qwen2_5_VLForConditionalGeneration",)

    def blocks(self, x: nn.Tensor, rows: int, columns: int) -> nn.Tensor:
        c = self.config
        side = max(c.window // self.unit, 1) * c.merge
        window = np.add.outer(np.arange(rows) // side * columns, np.arange(columns) // side).ravel()
        sizes = np.bincount(window)
        order = np.lexsort((window, sizes[window]))  # Those at the edges are smaller.
        windows = sorted(sizes[sizes > 0])
        x, rotate = nn.take(x, order), _vit.rotation(self.angles(rows, columns)[order])
        for count, block in enumerate(self.v.blk, 1):
            x = block(x, rotate, windows if c.period and count % c.period else ())
        return nn.take(x, order.argsort())
