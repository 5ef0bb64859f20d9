"""A value in a forward pass, and the record of how it is computed."""

import itertools
import math
from typing import Any

from ..errors import PluginError

_serials = itertools.count()


class Tensor:
    """Float32 values. The axes are in numpy's order, and the first one counts tokens."""

    __slots__ = ("inputs", "op", "serial", "shape", "subject")

    def __init__(
        self, op: str, inputs: tuple["Tensor", ...], shape: tuple[int, ...], subject: Any = None
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.subject = subject
        """What the operation applies: a layer, a weight, a number."""
        self.serial = next(_serials)
        """Greater than that of each input, so sorting by it gives an order to compute in."""

    def __repr__(self) -> str:
        return f"Tensor({self.op}, {self.shape})"

    def __add__(self, other: "Tensor") -> "Tensor":
        return self._elementwise("add", other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        if isinstance(other, Tensor):
            return self._elementwise("multiply", other)
        return Tensor("scale", (self,), self.shape, float(other))

    def split_heads(self, head_size: int) -> "Tensor":
        """(tokens, heads * head_size) to (tokens, heads, head_size)."""
        width = math.prod(self.shape[1:])
        require(head_size > 0 and width % head_size == 0, f"heads of size {head_size}", self)
        return Tensor("reshape", (self,), (self.shape[0], width // head_size, head_size))

    def _elementwise(self, op: str, other: "Tensor") -> "Tensor":
        require(other.shape == self.shape, op, self, other)
        return Tensor(op, (self, other), self.shape)


def require(fits: bool, operation: str, *operands: Tensor) -> None:
    """Stop a mistake of shape here: in ggml it would end the process."""
    if not fits:
        shapes = " and ".join(str(operand.shape) for operand in operands)
        raise PluginError(
            f"The forward pass cannot apply {operation} to {shapes}. "
            "This is a mistake in the architecture's plugin."
        )
