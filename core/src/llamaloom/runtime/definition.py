"""What a runner computes, apart from where: an architecture's model, and the edits to it."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import nn
from .lora import Adapter
from .ops.residual import Directions


class ModelDefinition(NamedTuple):
    """A model that is bound to its file's tensors, with its LoRA adapters and control vectors."""

    model: nn.Model
    adapters: Sequence[Adapter] = ()
    directions: Directions | None = None
