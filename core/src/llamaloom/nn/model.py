"""The base of every architecture."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .config import Config
from .module import Module
from .names import DECODER_NAMES, Names
from .tensor import Tensor


@dataclass(frozen=True)
class Inputs:
    """A forward pass's inputs, with an entry for each token of one or more sequences."""

    tokens: Tensor
    positions: Tensor
    segments: Tensor
    """0, or 1 for the tokens of a pair's second text."""


@dataclass(frozen=True)
class Encoding:
    """The result of a model that does not predict tokens."""

    embeddings: Tensor
    """(tokens, width), before pooling."""
    scores: Tensor | None = None
    """(tokens, labels). A text's are those of its first token, or in a causal model of its last."""


class Model(Module, abc.ABC):
    """A model family: its config, its weights, its forward pass and its checkpoints' names."""

    config_type: ClassVar[type[Config]]
    hf_classes: ClassVar[tuple[str, ...]] = ()
    """The entries of `architectures` in config.json that convert to this family."""
    hf_names: ClassVar[Names] = DECODER_NAMES
    """Each module's path here, and in a checkpoint. A weight may have an entry of its own."""
    spare: tuple[str, ...] = ()
    """Name prefixes of tensors that a file may have, and that this family does not use."""
    pair_separators = 1
    """How many separators stand between a query and a document that are to be ranked."""
    gives_probabilities = False
    """Whether its `Encoding.scores` are the labels' probabilities, and not their logits."""
    start_token: int | None = None
    """The decoder's start token, if this is an encoder-decoder, which then needs `encode`."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abc.abstractmethod
    def __call__(self, batch: Inputs) -> Tensor | Encoding:
        """Every token's logits or encoding. The runtime computes only the rows that are wanted."""

    def encode(self, batch: Inputs) -> list[Tensor]:
        """Run the encoder, and return what `Attention.remember` gave for each decoder layer."""
        raise NotImplementedError

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint of its `hf_classes` is its own, where two families share a class."""
        return True

    def prepare_conversion(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """For conversion: it sees the file's keys, the tokenizer's too, and may add some."""
        return {}

    def tensor_keys(self, read: Callable[[str], NDArray[np.float32]]) -> dict[str, Any]:
        """For conversion: keys whose values a checkpoint has as tensors, which it may `read`."""
        return {}

    def usual_hf_name(self, stored: str) -> str | None:
        """For conversion: a tensor's name as `hf_names` spells it, or None to leave it out."""
        return stored

    def hf_constants(self) -> Mapping[str, list[int]]:
        """For conversion: integer tensors that follow from the config, and are only checked."""
        return {}

    def from_hf(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """For conversion: a checkpoint's tensor as GGUF stores it under `name`."""
        return values
