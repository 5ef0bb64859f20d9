"""Weight declarations, and the tree of modules whose attribute paths name them."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .tensor import Weight

_Layer = TypeVar("_Layer", bound="Module")

calls: ContextVar[list[tuple["Module", Any]] | None] = ContextVar("calls", default=None)
"""If set, each module that runs is noted here with its result. That is what names the results."""
Edit = tuple[Callable[[Any], Any], Callable[[Any], Any]]
edits: ContextVar[Mapping["Module", Edit] | None] = ContextVar("edits", default=None)
"""If set, what the first argument and the result of some modules go through."""


def note(module: "Module", result: Any) -> None:
    if (noted := calls.get()) is not None:
        noted.append((module, result))


class Module:
    """A part of a model. `model.blk[0].attn_q.weight` is the tensor `blk.0.attn_q.weight`."""

    optional = False
    """If the file has none of its weights, the attribute that holds it becomes None."""
    flat = False
    """If so, its attribute is no part of its weights' names. GGUF's names have few levels."""

    def __init_subclass__(cls) -> None:
        if (forward := vars(cls).get("__call__")) is None:
            return

        @functools.wraps(forward)
        def noted(self: Module, *arguments: Any, **options: Any) -> Any:
            if (edited := edits.get()) and self in edited and type(self).__call__ is noted:
                before, after = edited[self]
                result = after(forward(self, before(arguments[0]), *arguments[1:], **options))
            else:
                result = forward(self, *arguments, **options)
            note(self, result)
            return result

        cls.__call__ = noted  # type: ignore[method-assign]

    def modules(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, each with the prefix of its weights' names."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Module):
                yield from value.modules(path if value.flat else f"{path}{name}.")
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

    def drop_absent(self, has: Callable[[str], bool]) -> None:
        """Remove each optional module of whose weights' names `has` knows none."""
        for path, parent in list(self.modules()):
            for attribute, child in vars(parent).items():
                if isinstance(child, Module) and child.optional:
                    names = (f"{path}{attribute}.{name}" for name, _ in child.weights())
                    if any(map(has, names)):
                        child.found()
                    else:
                        setattr(parent, attribute, None)

    def found(self) -> None:
        """Called when this optional module is in the file."""

    def bind(self, available: Container[str]) -> None:
        """Name each weight, given the names that a file has, and drop absent optional ones."""
        self.drop_absent(available.__contains__)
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


def optional(module: _Layer) -> _Layer | None:
    """Mark a module as optional: its attribute becomes None if the file lacks its weights."""
    module.optional = True
    return module
