"""A model's vision encoder, with a cache of its latest embeddings."""

import functools
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ... import nn
from ...config.engine import EngineOptions
from ...errors import InputError, UnsupportedError
from ...hookspecs import Tokenizer
from ...modelfile.images import read_image
from ...plugins import Plugins
from ...runtime.ops.residual import blocks_of
from ...runtime.runner import ModelRunner
from ...runtime.vision_runner import VisionRunner
from ..requests.base import Floats
from .image_spans import ImageSpan

if TYPE_CHECKING:
    from PIL.Image import Image

_CACHE_BYTES = 256 << 20
_decoding = threading.Lock()  # A small file may take a gigabyte for a moment.


@dataclass(frozen=True, eq=False)
class ImageInput:
    """A checked image of a request, which stays compressed until it is encoded."""

    source: "bytes | Image"
    digest: bytes
    layout: Sequence[str | nn.Tile]

    @property
    def tiles(self) -> list[nn.Tile]:
        return [part for part in self.layout if isinstance(part, nn.Tile)]


class VisionEncoder:
    """Turns images into embeddings, and caches them. The model's runner closes it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        runner: ModelRunner,
        tokenizer: Tokenizer,
        plugins: Plugins,
        options: EngineOptions,
    ) -> None:
        self.path = os.fspath(path)
        self._runner = vision_runner = VisionRunner(
            path,
            plugins,
            options,
            abort_flag=runner.abort_flag,
            min_tokens=options.image_min_tokens,
            max_tokens=options.image_max_tokens,
            offload=options.mmproj_offload,
            machine=runner.machine,
        )
        self.weights_digest = vision_runner.weights_digest
        try:
            _check_fit(self.path, vision_runner, runner, tokenizer.vocabulary.source)
        except BaseException:
            vision_runner.close()
            raise
        runner.companions.callback(vision_runner.close)
        runner.companion_guards += vision_runner.guards
        self.placeholders = vision_runner.placeholders
        own = tokenizer.encode(self.placeholders[0], special=True)
        self._pad_token = own[len(own) // 2] if {*own} <= {*tokenizer.control_tokens} else 0
        self.encodings = 0
        """How many tiles were encoded."""
        self._cache: OrderedDict[Hashable, Floats] = OrderedDict()
        self._decoded: tuple[bytes, Image] | None = None

    def prepare(self, source: "bytes | Image", name: str) -> ImageInput:
        """Check an image, and work out its tiles. Any thread may call this."""
        with _decoding:
            image = read_image(source, name=name)
        data = source if isinstance(source, bytes) else repr(image.size).encode() + image.tobytes()
        digest = hashlib.sha256(self._runner.identity.encode() + data).digest()
        layout = self._runner.lay_out(*image.size)
        return ImageInput(source if isinstance(source, bytes) else image, digest, layout)

    def expand_placeholders(
        self, tokens: Sequence[int], images: Sequence[ImageInput]
    ) -> tuple[list[int], list[ImageSpan]]:
        """Expand each negative token, which stands for the next tile, into that tile's span."""
        tiles = ((image, *one) for image in images for one in enumerate(image.tiles))
        placed: list[int] = []
        image_spans, vision_runner = [], self._runner
        for token in tokens:
            if token >= 0:
                placed.append(token)
                continue
            image, index, tile = next(tiles)
            digest = hashlib.sha256(image.digest + b"%d" % index).digest()
            image_spans.append(
                ImageSpan(
                    len(placed),
                    tile.rows,
                    tile.columns,
                    digest=int.from_bytes(digest[:16], "big"),
                    pad_token=self._pad_token,
                    bidirectional=vision_runner.bidirectional,
                    spatial=vision_runner.spatial,
                    embed=functools.partial(self._embed, image, index),
                )
            )
            placed += [self._pad_token] * (tile.rows * tile.columns)
        return placed, image_spans

    def _embed(self, image: ImageInput, index: int, cache_salt: Hashable) -> Floats:
        cache, key = self._cache, (cache_salt, image.digest, index)
        if key not in cache:
            if not (decoded := self._decoded) or decoded[0] != image.digest:
                decoded = self._decoded = image.digest, read_image(image.source)
            cache[key] = self._runner.encode(decoded[1], index)
            self.encodings += 1
            if index == len(image.tiles) - 1:
                self._decoded = None
            size = sum(values.nbytes for values in cache.values())
            while size > _CACHE_BYTES and len(cache) > 1:
                size -= cache.popitem(last=False)[1].nbytes
        cache.move_to_end(key)
        return cache[key]


def _check_fit(path: str, vision_runner: VisionRunner, runner: ModelRunner, model: str) -> None:
    plan, network = runner.plan, runner.definition.model
    if not plan.continues_text:
        raise UnsupportedError(f"{model} does not continue texts, so it takes no images.")
    spatial = any(rope.axes is not None for rope in network.layers_of(nn.Rope))
    if vision_runner.width != (width := plan.model.config.width):
        reason = f"its embeddings have {vision_runner.width} values, and the model's have {width}"
    elif vision_runner.spatial and not spatial:
        reason = f"it needs positions with rows and columns, which {plan.model.architecture} lacks"
    elif vision_runner.depth > len(blocks_of(network, "images")):
        reason = f"it has embeddings for {vision_runner.depth} layers"
    elif vision_runner.bidirectional and vision_runner.most_tokens > plan.batch:
        raise InputError(
            f"The {vision_runner.most_tokens} tokens of an image must run in one step, and a step "
            f"has {plan.batch}. Raise -ub and -b."
        )
    else:
        return
    raise InputError(f"{path} is not the vision encoder of {model}: {reason}. Use its own.")
