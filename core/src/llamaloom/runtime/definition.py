"""What a runner computes, apart from where: an architecture's model, and the edits to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..modelfile import ModelFile
from .lora import Adapter
from .ops.residual import Directions

DRAFT_PREFIX = "draft.0."
"""What the names of another file's tensors get, so that they make one layer of the model."""


class ModelDefinition(NamedTuple):
    """A model that is bound to its file's tensors, with its LoRA adapters and control vectors."""

    model: nn.Model
    adapters: Sequence[Adapter] = ()
    directions: Directions | None = None
    head: nn.DraftHead | None = None
    """Its draft head, which is among the model's modules."""
    draft_path: Path | None = None
    """The head's file, if it is not the model's."""
    draft_vocabulary: NDArray[np.int64] | None = None
    """The token of each of the head's logits, if it has fewer than the model."""

    @contextmanager
    def whole(self, file: ModelFile) -> Iterator[ModelFile]:
        """The model's open file, with the tensors of its draft head."""
        if self.draft_path is None:
            yield file
            return
        with ModelFile(self.draft_path) as other:
            yield file.joined(other, DRAFT_PREFIX)
