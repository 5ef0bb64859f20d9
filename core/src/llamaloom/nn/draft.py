"""Draft heads: small networks that propose tokens from a model's hidden states."""

import abc
import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .functions import join
from .layers import Linear
from .model import Inputs, Model
from .module import Module, optional
from .names import by_layer
from .tensor import ForwardError, Tensor

if TYPE_CHECKING:
    from .decoder import Decoder

MTP_NAMES = by_layer(
    "model.layers.{}.",
    nextn__eh_proj="eh_proj",
    nextn__enorm="enorm",
    nextn__hnorm="hnorm",
    nextn__shared_head_norm=("shared_head.norm", "final_layernorm"),
    nextn__shared_head_head="shared_head.head",
)
"""What DeepSeek V3 calls the parts of an MTP layer. It is the layer after the model's last."""
_QWEN_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


class DraftHead(Module, abc.ABC):
    """A network that predicts the next token from a token and the hidden state before it.

    The runtime keeps the KV cache of its `Attention` layers beside the model's, in the same pages.
    A head that has none sees only the latest draft token, always at the first one's position.
    """

    @abc.abstractmethod
    def read(self, results: Mapping[Module, Any]) -> Tensor:
        """Each token's hidden state, (tokens, size), given the results of the model's modules."""

    @abc.abstractmethod
    def draft(self, batch: Inputs, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the hidden state that a further draft token starts from."""


class NextN(Module):
    """The weights that an MTP layer has beside its block."""

    def __init__(self, c: Any, *, own_output: bool = False) -> None:
        self.enorm, self.hnorm = c.norm(), c.norm()
        self.eh_proj = Linear(2 * c.width, c.width)
        self.shared_head_norm = optional(c.norm())
        self.shared_head_head = optional(Linear(c.width, c.vocab_size)) if own_output else None

    def __call__(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """`hidden` may be (tokens, streams, width). Each stream is then projected alone."""
        embedded, hidden = self.enorm(embedded), self.hnorm(hidden)
        if len(hidden.shape) == 2:
            return self.eh_proj(join(embedded, hidden))
        streams = (self.eh_proj(join(embedded, hidden[:, n])) for n in range(hidden.shape[1]))
        return functools.reduce(join, streams).reshape(*hidden.shape)


class MTP(DraftHead):
    """A multi-token prediction layer: one more block, between the model's embedding and output.

    Hidden states are taken after the last norm if `normed`, and else before it. Files often have
    copies of the embedding and the output for this layer. Only with `own_output` is one loaded.
    """

    unnumbered: tuple[Module, ...] = ()
    """Flat modules whose tensors have no layer's number, and so need a file of the layer's own."""

    def __init__(
        self,
        model: "Decoder",
        c: Any,
        block: Callable[..., Tensor],
        *,
        normed: bool = True,
        own_output: bool = False,
    ) -> None:
        self.nextn, self.block = NextN(c, own_output=own_output), block
        vars(block)["flat"] = True
        self._model, self._normed = (model,), normed  # A tuple is no part of the tree of modules.

    def read(self, results: Mapping[Module, Any]) -> Tensor:
        [model] = self._model
        hidden: Tensor = results[model.output_norm if self._normed else model.blk[-1]]  # type: ignore[index]
        return hidden.join_heads() if len(hidden.shape) > 2 else hidden

    def draft(self, batch: Inputs, hidden: Tensor) -> tuple[Tensor, Tensor]:
        [model], nextn = self._model, self.nextn
        if hidden.shape[1] != (width := model.config.width):
            hidden = hidden.split_heads(width)
        x = self.mix(nextn(model.token_embd(batch.tokens), hidden), batch)
        normed = self.finish(x)
        logits = (nextn.shared_head_head or model.output)(normed)
        return logits, normed if self._normed else x.join_heads()

    def mix(self, x: Tensor, batch: Inputs) -> Tensor:
        """Run the block. Override it if the family's blocks take other arguments."""
        return self.block(x, batch.positions)

    def finish(self, x: Tensor) -> Tensor:
        """From the block's result to the input of the output matrix."""
        norm: Callable[[Tensor], Tensor] = self.nextn.shared_head_norm or self._model[0].output_norm
        return norm(x)


class DraftModel(Model, DraftHead):
    """A draft head that has a GGUF file and an architecture of its own.

    If the file has the tensor `d2t`, that gives the token of each logit. In conversion, the
    target's config.json is under `target_config`, if the user has named it.
    """

    @classmethod
    def hf_claims(cls, hf_config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint is of this family. It is asked before any language model."""
        return any(name in cls.hf_classes for name in hf_config["architectures"])

    @abc.abstractmethod
    def attach(self, target: "Decoder") -> None:
        """Take what it shares with the target model, or raise `InputError` if they do not fit."""

    def __call__(self, batch: Inputs) -> Tensor:
        raise ForwardError("A draft head cannot run without its target model.")


def numbered_mtp_name(name: str, layer: int) -> str:
    """A checkpoint's tensor under `mtp.`, as Qwen has them, renamed to one of a numbered layer."""
    if found := re.fullmatch(r"(?:model\.)?mtp\.layers\.(\d+)\.(.*)", name):
        return f"model.layers.{layer + int(found[1])}.{found[2]}"
    if found := re.fullmatch(r"(?:model\.)?mtp\.(\w+)(\..*)", name):
        return f"model.layers.{layer}.{_QWEN_NAMES.get(found[1], found[1])}{found[2]}"
    return name
