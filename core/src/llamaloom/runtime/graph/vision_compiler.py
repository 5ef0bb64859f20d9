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


class TileKey(NamedTuple):
    """All that a tile's graph depends on."""

    pixels: tuple[int, ...]
    """The rows and columns of patches, and the values of each."""
    tile: nn.Tile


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
        tile, patches = self.encoder.largest_tile()
        return [TileKey((*patches, 3 * self.encoder.config.patch_size**2), tile)]

    def compile(self, key: TileKey) -> CompiledGraph:
        plan, name = self._plan, f"The vision encoder {type(self.encoder).__module__}"
        result = traced(name, self.encoder.embed_tile, pixel_input(key.pixels), key.tile)
        tokens = key.tile.rows * key.tile.columns
        check_shape(name, result, (tokens, *plan.signature.shapes["embeddings"]))
        graph = GraphBuilder(
            stored=self._stored,
            threads=plan.threads.prefill,
            on_gpus=plan.uses_gpus,
            exact_sums=plan.weights.exact_sums,
        )
        values, spans = self._lower(graph, ancestors([result]))
        results = [graph.reshape(settle(values[result]), result.shape)]
        return CompiledGraph(graph, self._work(graph, [], results, spans), results, spans)
