"""What every way to attend has in common: the types and size of its memory, and two rules."""

import abc

from .. import nn
from ..ggml.arena import Shape
from ..ggml.library import Handle
from ..ggml.types import TensorType
from ..memory import Step
from ..nn import Tensor
from .graph import Graph
from .lowering import Rule

BLOCK = 256
"""The pool is whole blocks of this many slots."""


def whole_blocks(slots: int) -> int:
    return slots + -slots % BLOCK


class Attention(abc.ABC):
    def __init__(self, key_type: TensorType, value_type: TensorType) -> None:
        self.key_type, self.value_type = key_type, value_type

    @property
    def rules(self) -> dict[str, Rule]:
        return {"remember": self.remember, "attend": self.attend}

    def bytes_per_token(self, layer: nn.Attention) -> int:
        shape = layer.kv_heads, layer.head_size
        return self.key_type.nbytes(shape) + self.value_type.nbytes(shape)

    @abc.abstractmethod
    def pools(self, layer: nn.Attention, slots: int) -> list[tuple[TensorType, Shape]]:
        """The tensors of a layer's memory."""

    @abc.abstractmethod
    def extent(self, step: Step) -> int:
        """The slots that a step's graph must provide for, rounded up so that it serves many."""

    @abc.abstractmethod
    def remember(self, g: Graph, node: Tensor, k: Handle, v: Handle) -> list[Handle]:
        """Store the batch's keys and values. Reading the pool through the results comes after."""

    @abc.abstractmethod
    def attend(self, g: Graph, node: Tensor, q: Handle, memory: list[Handle]) -> Handle: ...
