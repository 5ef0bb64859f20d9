"""Runs a vision encoder (an mmproj file): from images to their embeddings in a prompt."""

import hashlib
import os
import weakref
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..config.options import LoadOptions
from ..errors import ComputeError, InputError, LlamaloomError, ModelFileError, PluginError
from ..ggml import buffers
from ..ggml.executor import AbortFlag, Executor
from ..ggml.library import Handle
from ..ggml.workspace import Work
from ..modelfile import ModelFile
from ..modelfile.digest import WeightsDigest
from ..nn.tensor import ForwardError
from ..nn.vision import full_attention, pixel_input
from ..plugins import Plugins
from .graph.builder import GraphBuilder
from .graph.expansion import ancestors
from .graph.lowering import RULES, lower, settle
from .loading.model_loader import bind_encoder, blaming
from .loading.weights import Weights, reading
from .ops import vision
from .ops.fused_matmul import FusedMatmul
from .planning.auto_fit import OffloadChoice
from .planning.devices import Machine, open_machine
from .planning.partition import divide
from .planning.placement import Placer
from .runner import Cancelled, closed, free

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECT = 200
"""The largest aspect ratio of an image."""
MAX_TOKENS = 1 << 16
_MAX_PATCHES = 1 << 18


class VisionRunner:
    """Loads and runs a vision encoder. One thread at a time may `encode`, and any `lay_out`.

    `machine` is that of the language model's plan, which must then outlast this. Without it the
    devices are opened anew, which an RPC worker that already serves the model refuses.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        plugins: Plugins,
        options: LoadOptions,
        *,
        abort_flag: AbortFlag,
        min_tokens: int = 0,
        max_tokens: int = 0,
        offload: bool = True,
        machine: Machine | None = None,
    ) -> None:
        if not 0 <= min_tokens <= (max_tokens or min_tokens) <= MAX_TOKENS // 2:
            raise InputError(
                f"--image-min-tokens is {min_tokens} and --image-max-tokens is {max_tokens}. They "
                f"must be in this order, and at most {MAX_TOKENS // 2}."
            )
        offload = offload and options.n_gpu_layers != 0
        # These options name the language model's tensors.
        changes: dict[str, object] = {"override_tensor": {}}
        changes |= {} if offload else {"device": ["none"], "rpc": []}
        options = options.model_copy(update=changes)
        with ModelFile(path) as file, ExitStack() as resources:
            self._file = file
            self._encoder = encoder = bind_encoder(file, plugins)
            if min_tokens or max_tokens:
                encoder.limit_tokens(min_tokens, max_tokens)
            if encoder.most_tokens > MAX_TOKENS:
                raise ModelFileError(
                    f"{file.path} gives up to {encoder.most_tokens:,} tokens for a tile, and the "
                    f"limit is {MAX_TOKENS:,}. Set --image-max-tokens, or use another file."
                )
            self.name, self.placeholders = encoder.projector_type, encoder.placeholders
            self.width: int = encoder.config.output_width
            self.depth, self.most_tokens = encoder.depth, encoder.most_tokens
            self.bidirectional, self.spatial = encoder.bidirectional, encoder.spatial
            settings = f"{self.name} {encoder.config!r}".encode()
            self.identity = hashlib.sha256(settings + file.sample()).hexdigest()
            self.weights_digest = resources.enter_context(closing(WeightsDigest(file)))
            self._machine = machine or resources.enter_context(
                closing(open_machine(plugins, options))
            )
            self._load(file, options, abort_flag, resources, offload=offload)
            self._process = None if self.device.is_cpu else os.getpid()
            self._release = weakref.finalize(self, free, resources.pop_all(), self._process)
        self._release.atexit = False
        self._latest: tuple[Image, list[Image]] | None = None
        self._compiled: tuple[object, GraphBuilder, Work, Handle] | None = None

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        """The texts and tiles that stand for an image of this size in a prompt."""
        if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
            raise InputError(
                f"An image of {width} x {height} pixels is too narrow: one side may be up to "
                f"{MAX_ASPECT} times the other. Crop or pad it."
            )
        return self._encoder.lay_out(width, height)

    def encode(self, image: "Image", index: int) -> NDArray[np.float32]:
        """The (rows * columns, depth * width) embeddings of one tile of an RGB image."""
        if not self._release.alive:
            raise closed()
        if self._process and self._process != os.getpid():
            raise ComputeError("A vision encoder on a GPU does not survive a fork. Load it again.")
        tiles = [part for part in self.lay_out(*image.size) if isinstance(part, nn.Tile)]
        tile = tiles[index]
        if not (self._latest and self._latest[0] is image):
            self._latest = image, self._encoder.cut(image)
        pixels = _patches(self._latest[1][index], self._encoder.config)
        if index == len(tiles) - 1:
            self._latest = None
        result = np.empty((tile.rows * tile.columns, self.depth * self.width), np.float32)
        if not (self._compiled and self._compiled[0] == pixels.shape):
            self._compiled = None
            with blaming(self._file):
                self._compiled = pixels.shape, *self._compile(pixels.shape, result.shape)
        _, graph, work, output = self._compiled
        graph.fill_inputs(pixels)
        with reading(self.guards):
            if not self._executor.compute(work, self._workspace, threads=self._threads):
                raise Cancelled
        buffers.read(output, result)
        self._machine.check()
        if not np.isfinite(result).all():
            raise ComputeError(
                "The vision encoder gave values that are not numbers. Its file is damaged: "
                "download or convert it again."
            )
        return result

    def close(self) -> None:
        self._release()
        self._latest = self._compiled = None

    def _load(
        self,
        file: ModelFile,
        options: LoadOptions,
        abort_flag: AbortFlag,
        resources: ExitStack,
        *,
        offload: bool,
    ) -> None:
        machine, parts = self._machine, divide(self._encoder)
        gpus = list(machine.gpus) if offload else []
        if gpus and options.main_gpu >= len(gpus):
            raise InputError(f"--main-gpu is {options.main_gpu}, but there are {len(gpus)} GPUs.")
        gpu = gpus[options.main_gpu] if gpus else None
        self.device = gpu or machine.cpu
        placer = Placer(file, parts, machine, options, row_shares={})
        self._threads = threads = placer.threads.prefill
        devices = list(dict.fromkeys([self.device, machine.cpu]))
        self._executor = resources.enter_context(
            closing(Executor(devices, abort_flag, threads=threads))
        )
        self._workspace = self._executor.workspace()
        choice = OffloadChoice((gpu,) * len(parts.layers), 0, 0)
        weights, _ = placer.place(choice, None, {})
        placements = weights.placements
        self._weights = Weights(
            file,
            placements,
            resources,
            products=weights.products,
            threads=threads,
            check=machine.check,
        )
        self.guards = self._weights.guards
        if options.use_mlock:
            self._weights.lock()
        backend = machine.backends[self.device].backend
        self._exact_sums = {
            w for w, p in placements.items() if backend.rough_sums and p.type.block == 1
        }
        self._rules = RULES | vision.RULES
        self._rules[full_attention] = vision.attention_rule(
            backend, self.device, kernels=options.kernels, flash=options.flash_attn
        )
        if weights.products:
            self._rules |= FusedMatmul(weights.products, placements).rules

    def _compile(
        self, pixels: tuple[int, ...], expected: tuple[int, ...]
    ) -> tuple[GraphBuilder, Work, Handle]:
        if (patches := pixels[0] * pixels[1]) > _MAX_PATCHES:
            raise InputError(
                f"{self._file.path} makes {patches:,} patches of this image, and the limit is "
                f"{_MAX_PATCHES:,}. Set --image-max-tokens, or use another file."
            )
        culprit = f"The vision encoder {type(self._encoder).__module__}"
        try:
            result = self._encoder.embed(pixel_input(pixels))
        except LlamaloomError:
            raise
        except Exception as error:
            raise ForwardError(f"{culprit} failed: {error!r}.") from error
        if not isinstance(result, nn.Tensor) or result.shape != expected:
            raise ForwardError(f"{culprit} gave {result!r}, not embeddings of {expected}.")
        operations, stored = ancestors([result]), self._weights.tensors
        ruleless = {node.op for node in operations} - self._rules.keys()
        if unknown := [op.name for op in ruleless if not op.lowering]:
            raise PluginError(f"{culprit} uses {', '.join(unknown)}, which is for language models.")
        graph = GraphBuilder(
            stored=dict[object, Handle](stored.items()),
            threads=self._threads,
            on_gpus=not self.device.is_cpu,
            exact_sums=self._exact_sums,
        )
        output = graph.reshape(settle(lower(graph, operations, self._rules)[result]), expected)
        size = graph.count + 2 * len(stored)
        pins = [(node, self._machine.cpu) for node in graph.customs if graph.on_gpus]
        work = Work(graph, graph.graph([], [output], size=size), size, pins)
        self._workspace.allocate(work)
        return graph, work, output


def _patches(tile: "Image", c: nn.ImageConfig) -> NDArray[np.float32]:
    """(rows, columns, values), each patch by colour. Pixels beyond the last patch are dropped."""
    size = c.patch_size
    rows, columns = tile.height // size, tile.width // size
    levels = np.asarray(tile)[: rows * size, : columns * size].reshape(rows, size, columns, size, 3)
    values = levels.transpose(0, 2, 4, 1, 3).astype(np.float32, order="C") / np.float32(255)
    mean, std = np.array([c.mean, c.std], np.float32)[..., None, None]
    return np.asarray((values - mean) / std, np.float32).reshape(rows, columns, -1)
