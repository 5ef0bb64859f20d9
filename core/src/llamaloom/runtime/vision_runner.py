"""Runs a vision encoder (an mmproj file): from images to their embeddings in a prompt."""

import hashlib
import json
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..errors import ComputeError, InputError
from ..ggml import buffers
from ..ggml.executor import AbortFlag
from ..modelfile import ModelFile
from ..modelfile.digest import WeightsDigest
from .base_runner import Runner
from .graph.cache import GraphCache
from .graph.vision_compiler import TileKey, VisionCompiler
from .loading.model_loader import blaming
from .planning.scheduler import PlannedModel

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_ASPECT_RATIO = 200
_MAX_PATCHES = 1 << 18


class VisionRunner(Runner):
    """Runs a vision encoder. Its `machine` must outlast it. Any thread may call `lay_out`."""

    def __init__(self, file: ModelFile, planned: PlannedModel, abort_flag: AbortFlag) -> None:
        super().__init__(planned)
        self._file, resources = file, ExitStack()
        with self._loading(file, resources, abort_flag, None) as weights:
            compiler = VisionCompiler(self.definition, self.plan, weights)
            self.encoder = compiler.encoder
            self._graphs = GraphCache(compiler, self._executor, 1)
            self._workspace = self._executor.workspace()
            # Saved states name their images by this, so a field that a config gains is left out.
            keys = self.encoder.projector_type, self.encoder.config.to_gguf()
            settings = json.dumps(keys, sort_keys=True, default=str).encode()
            self.identity = hashlib.sha256(settings + file.sample()).hexdigest()
            self.weights_digest = resources.enter_context(closing(WeightsDigest(file)))
        self._latest: tuple[Image, list[Image]] | None = None

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        """The texts and tiles that stand for an image of this size in a prompt."""
        if not 0 < max(width, height) <= _MAX_ASPECT_RATIO * min(width, height):
            raise InputError(
                f"An image of {width} x {height} pixels is too narrow: one side may be up to "
                f"{_MAX_ASPECT_RATIO} times the other. Crop or pad it."
            )
        return self.encoder.lay_out(width, height)

    def encode(self, image: "Image", index: int) -> NDArray[np.float32]:
        """The (rows * columns, depth * width) embeddings of one tile of an RGB image."""
        self._check_loaded()
        tiles = [part for part in self.lay_out(*image.size) if isinstance(part, nn.Tile)]
        tokens = tiles[index].rows * tiles[index].columns
        if not (self._latest and self._latest[0] is image):
            self._latest = image, self.encoder.cut(image)
        pixels = _patches(self._latest[1][index], self.encoder.config)
        if index == len(tiles) - 1:
            self._latest = None
        if (patches := pixels.shape[0] * pixels.shape[1]) > _MAX_PATCHES:
            raise InputError(
                f"{self._file.path} makes {patches:,} patches of this image, and the limit is "
                f"{_MAX_PATCHES:,}. Set --image-max-tokens, or use another file."
            )
        with blaming(self._file):
            compiled = self._graphs.ready(TileKey(pixels.shape, tiles[index]), self._workspace)
        self._compute(compiled, self._workspace, pixels)
        result = np.empty((tokens, *self.plan.signature.shapes["embeddings"]), np.float32)
        buffers.read(compiled.results[0], result)
        self.machine.check()
        if not np.isfinite(result).all():
            raise ComputeError(
                "The vision encoder gave values that are not numbers. Its file is damaged: "
                "download or convert it again."
            )
        return result

    def close(self) -> None:
        self._release()
        self._graphs.clear()
        self._latest = None


def _patches(tile: "Image", c: nn.ImageConfig) -> NDArray[np.float32]:
    """(rows, columns, values), each patch by colour. Pixels beyond the last patch are dropped."""
    size = c.patch_size
    rows, columns = tile.height // size, tile.width // size
    levels = np.asarray(tile)[: rows * size, : columns * size].reshape(rows, size, columns, size, 3)
    values = levels.transpose(0, 2, 4, 1, 3).astype(np.float32, order="C") / np.float32(255)
    mean, std = np.array([c.mean, c.std], np.float32)[..., None, None]
    return np.asarray((values - mean) / std, np.float32).reshape(rows, columns, -1)
