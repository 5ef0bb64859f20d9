"""Compiles a vision encoder's graphs: one for each size of tile."""

from collections.abc import Mapping
from typing import NamedTuple

from ... import nn
from ...ggml.library import Handle
from ...nn.vision import full_attention, pixel_input
from ..definition import ModelDefinition
from ..ops import vision
from ..planning.plan import Plan
from .base_compiler import CompiledGraph, Compiler
from .builder import GraphBuilder
from .expansion import ancestors, check_shape, traced
from .lowering import settle

_SMALL_SIDE, _HUGE_SIDE = 64, 1 << 15  # Pixels.


class TileKey(NamedTuple):
    """All that a tile's graph depends on."""

    pixels: tuple[int, ...]
    """The rows and columns of patches, and the values of each."""
    tokens: int


class VisionCompiler(Compiler[TileKey]):
    """Traces and lowers the `embed` method of a vision encoder."""

    def __init__(
        self, definition: ModelDefinition, plan: Plan, stored: Mapping[object, Handle]
    ) -> None:
        super().__init__(definition, plan, stored)
        assert isinstance(definition.model, nn.ImageEncoder)
        self.encoder = definition.model
        attention = vision.attention_rule(plan.kv_cache.attention, plan.weights.layer_devices[0])
        self._rules |= vision.RULES | {full_attention: attention}

    def largest_keys(self) -> list[TileKey]:
        """The tile of a huge square image. Cutting a small one tells the patches for a token."""
        from PIL import Image

        small, large = (
            next(part for part in self.encoder.lay_out(side, side) if isinstance(part, nn.Tile))
            for side in (_SMALL_SIDE, _HUGE_SIDE)
        )
        sample = self.encoder.cut(Image.new("RGB", (_SMALL_SIDE, _SMALL_SIDE)))[0]
        size = self.encoder.config.patch_size
        rows = sample.height // size * large.rows // small.rows
        columns = sample.width // size * large.columns // small.columns
        return [TileKey((rows, columns, 3 * size**2), large.rows * large.columns)]

    def compile(self, key: TileKey) -> CompiledGraph:
        plan, name = self._plan, f"The vision encoder {type(self.encoder).__module__}"
        result = traced(name, self.encoder.embed, pixel_input(key.pixels))
        check_shape(name, result, (key.tokens, *plan.signature.shapes["embeddings"]))
        graph = GraphBuilder(
            stored=self._stored,
            threads=plan.threads.prefill,
            on_gpus=plan.uses_gpus,
            exact_sums=plan.weights.exact_sums,
        )
        values, spans = self._lower(graph, ancestors([result]))
        results = [graph.reshape(settle(values[result]), result.shape)]
        return CompiledGraph(graph, self._work(graph, [], results, spans), results, spans)
