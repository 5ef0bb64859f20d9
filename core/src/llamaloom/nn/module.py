"""Weight declarations, and the tree of modules whose attribute paths name them."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Layer = TypeVar("_Layer", bound="Module")


class Weight:
    """A tensor that the model file must hold, unless it is optional or tied to another."""

    def __init__(
        self, *shape: int, optional: bool = False, tied_to: "Weight | None" = None
    ) -> None:
        self.shape = shape
        self.optional = optional
        """If the file lacks it, the attribute that holds it becomes None."""
        self.tied_to = tied_to
        """The weight that stands in if the file lacks this one."""
        self.name = ""
        """Its name in the file. `Module.bind` sets it."""


class Module:
    """A part of a model. `model.blk[0].attn_q.weight` is the tensor `blk.0.attn_q.weight`."""

    def modules(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, each with the prefix of its weights' names."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Module):
                yield from value.modules(f"{path}{name}.")
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    if isinstance(item, Module):
                        yield from item.modules(f"{path}{name}.{index}.")

    def layers_of(self, kind: type[_Layer]) -> list[_Layer]:
        """The modules of one class, each once."""
        return list(dict.fromkeys(m for _, m in self.modules() if isinstance(m, kind)))

    def weights(self) -> Iterator[tuple[str, Weight]]:
        """Every declared weight, with its attribute path."""
        for path, _, attribute, weight in self._declarations():
            yield path + attribute, weight

    def bind(self, available: Container[str]) -> None:
        """Name each weight, given the names that a file has, and drop absent optional ones."""
        declarations = list(self._declarations())
        for path, _, attribute, weight in declarations:
            weight.name = path + attribute
        for _, module, attribute, weight in declarations:
            if weight.name in available:
                continue
            if weight.tied_to is not None:
                weight.name = weight.tied_to.name
            elif weight.optional:
                setattr(module, attribute, None)

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        """For conversion: own weights, by attribute, that GGUF stores and a checkpoint implies."""
        return {}

    def _declarations(self) -> Iterator[tuple[str, "Module", str, Weight]]:
        for path, module in self.modules():
            for attribute, value in vars(module).items():
                if isinstance(value, Weight):
                    yield path, module, attribute, value
