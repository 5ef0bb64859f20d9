"""The decoder-only language model that most architectures extend."""

import abc
import re
from collections.abc import Callable
from typing import Any, ClassVar

from .config import DecoderConfig
from .draft import MTP, DraftHead, numbered_mtp_name
from .layers import Embedding, Linear
from .model import Encoding, Inputs, Model
from .names import Values
from .rope import Rope, interleave_halves
from .tensor import Tensor

_NOT_TEXT = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|multi_modal_projector|embed_(vision|audio)|mtp)\."
    r"|(model\.)?image_newline"
)
_BARE = re.compile(r"(embed_tokens|layers|norm)\.")


class Decoder(Model):
    """A decoder-only model: an embedding, blocks, a norm, and an LM head that may be tied."""

    config_type: ClassVar[type[Any]] = DecoderConfig
    interleaved: ClassVar[bool] = False
    """Whether RoPE's pairs are neighbours in GGUF."""
    hf_interleaved: ClassVar[bool] = False
    """Whether RoPE's pairs are neighbours in a checkpoint."""
    hf_has_drafts: ClassVar[bool] = False
    """Whether a checkpoint may have multi-token prediction (MTP) layers that are left out."""
    runs_mtp: ClassVar[bool] = False
    """Whether the first such layer is converted, and drafts as `mtp` declares it."""

    def __init__(self, c: Any) -> None:
        super().__init__(c)
        self.token_embd = Embedding(c.vocab_size, c.width)
        self.begin(c)
        self.blk = [self.block(layer) for layer in c.each_layer()]
        self.output_norm = c.norm()
        self.output = Linear(c.width, c.vocab_size, tied_to=self.token_embd)
        self.spare = tuple(f"blk.{layer}." for layer in range(len(self.blk), c.layers))

    def begin(self, c: Any) -> None:
        """Declare what comes before the blocks, and what they share."""
        self.rope_freqs = Rope(c, interleaved=self.interleaved)

    @abc.abstractmethod
    def block(self, c: Any) -> Callable[..., Tensor]:
        """One layer's module, given that layer's config."""

    def mtp(self, c: Any) -> DraftHead:
        """The MTP layer, given its config. It is the layer after the last block."""
        return MTP(self, c, self.block(c))

    def __call__(self, batch: Inputs) -> Tensor | Encoding:
        x = self.embed(batch)
        for block in self.blk:
            x = block(x, batch.positions)
        return self.finish(x)

    def embed(self, batch: Inputs) -> Tensor:
        return self.token_embd(batch.tokens)

    def finish(self, x: Tensor) -> Tensor | Encoding:
        return self.logits(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.output(self.output_norm(x))

    def usual_hf_name(self, stored: str) -> str | None:
        """The language model's tensors, whatever they were saved within."""
        name = stored.removeprefix("language_model.").replace("model.language_model.", "model.")
        name = "model." + name if _BARE.match(name) else name.removeprefix("transformer.")
        if self.config.draft_layers:
            name = numbered_mtp_name(name, self.config.layers - self.config.draft_layers)
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        beyond = layer and int(layer[1]) >= self.config.layers
        draft = (self.hf_has_drafts or self.runs_mtp) and beyond
        return None if draft or _NOT_TEXT.match(name) else name

    def from_hf(self, name: str, values: Values) -> Values:
        if self.interleaved and not self.hf_interleaved and re.search(r"\.attn_[qk]\.", name):
            return interleave_halves(values, self.config.head_size)
        return values
