"""A model's vision encoder, with a cache of its latest embeddings."""

import functools
import hashlib
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ... import nn
from ...config.engine import EngineOptions
from ...errors import InputError, LlamaloomWarning, UnsupportedError
from ...hookspecs import Tokenizer
from ...modelfile import ModelFile
from ...modelfile.images import read_image
from ...plugins import Plugins
from ...runtime.ops.residual import blocks_of
from ...runtime.planning.vision_plan import plan_encoder
from ...runtime.runner import ModelRunner
from ...runtime.vision_runner import VisionRunner
from ..requests.base import Floats
from ..state.disk_sequence import arithmetic_of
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
        with ModelFile(path) as file:
            planned = plan_encoder(file, plugins, runner.machine, options)
            for message in planned.plan.notes.warnings:
                warnings.warn(message, LlamaloomWarning, stacklevel=2)
            _check_fit(self.path, planned.definition.model, runner, tokenizer.vocabulary.source)
            self._runner = VisionRunner(file, planned, runner.abort_flag)
        runner.companions.callback(self._runner.close)
        runner.companion_guards += self._runner.guards
        self.weights_digest = self._runner.weights_digest
        self.arithmetic = arithmetic_of(planned.plan, plugins)
        self.placeholders = self._runner.encoder.placeholders
        own = tokenizer.encode(self.placeholders[0], special=True)
        self._pad_token = own[len(own) // 2] if {*own} <= {*tokenizer.control_tokens} else 0
        if (needed := self._runner.encoder.pad_token) is not None:
            self._pad_token = needed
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
        image_spans: list[ImageSpan] = []
        encoder = self._runner.encoder
        for token in tokens:
            if token >= 0:
                placed.append(token)
                continue
            image, index, tile = next(tiles)
            digest = hashlib.sha256(image.digest + b"%d" % index).digest()
            first = len(placed) - (image_spans[-1].saved_positions if image_spans else 0)
            places = tile.positions(first, len(image_spans)).tolist() if encoder.spatial else ()
            image_spans.append(
                ImageSpan(
                    len(placed),
                    len(placed) + tile.rows * tile.columns,
                    digest=int.from_bytes(digest[:16], "big"),
                    pad_token=self._pad_token,
                    bidirectional=encoder.bidirectional,
                    places=places,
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


def _check_fit(path: str, encoder: nn.Model, runner: ModelRunner, model: str) -> None:
    assert isinstance(encoder, nn.ImageEncoder)
    plan, network = runner.plan, runner.definition.model
    if not plan.continues_text:
        raise UnsupportedError(f"{model} does not continue texts, so it takes no images.")
    spatial = any(rope.axes is not None for rope in network.layers_of(nn.Rope))
    windows = [layer.window for layer in network.layers_of(nn.Attention) if layer.window]
    window = min(windows, default=encoder.most_tokens)
    if (own := encoder.config.output_width) != (width := plan.model.config.width):
        reason = f"its embeddings have {own} values, and the model's have {width}"
    elif encoder.spatial and not spatial:
        reason = f"it needs positions with rows and columns, which {plan.model.architecture} lacks"
    elif encoder.depth > len(blocks_of(network, "images")):
        reason = f"it has embeddings for {encoder.depth} layers"
    elif encoder.bidirectional and encoder.most_tokens > plan.max_batch_tokens:
        raise InputError(
            f"The {encoder.most_tokens} tokens of an image must run in one step, and a step "
            f"has {plan.max_batch_tokens}. Raise -ub and -b."
        )
    elif encoder.bidirectional and encoder.most_tokens > window:
        raise InputError(
            f"The {encoder.most_tokens} tokens of an image must all see each other, and the "
            f"model's sliding window has {window}. Set --image-max-tokens {window}, or fewer."
        )
    else:
        return
    raise InputError(f"{path} is not the vision encoder of {model}: {reason}. Use its own.")
