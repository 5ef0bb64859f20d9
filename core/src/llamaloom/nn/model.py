"""The base of every architecture."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .config import Config
from .module import Module
from .tensor import Tensor

DECODER_NAMES: Mapping[str, str] = {
    "token_embd": "model.embed_tokens",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}
"""What most decoders in transformers call each module. `{}` is a layer's number."""


@dataclass(frozen=True)
class Inputs:
    """A batch, with one entry for each token. Its tokens may belong to several sequences."""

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
    """(tokens, labels). A text's are those of its first token."""


class Model(Module, abc.ABC):
    """A model family: its config, its weights, its forward pass and its checkpoints' names."""

    config_type: ClassVar[type[Config]]
    hf_classes: ClassVar[tuple[str, ...]] = ()
    """The entries of `architectures` in config.json that convert to this family."""
    hf_names: ClassVar[Mapping[str, str]] = DECODER_NAMES
    """Each module's path here, and in a checkpoint. A weight may have an entry of its own."""
    spare: tuple[str, ...] = ()
    """The starts of the names of tensors that a file may have, and that are of no use here."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abc.abstractmethod
    def __call__(self, batch: Inputs) -> Tensor | Encoding:
        """Every token's logits or encoding. The runtime computes only the rows that are wanted."""

    def usual_hf_name(self, stored: str) -> str | None:
        """For conversion: a tensor's name as `hf_names` spells it, or None to leave it out."""
        return stored

    def from_hf(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """For conversion: a checkpoint's tensor as GGUF stores it under `name`."""
        return values
