"""The contract of plugins that take part in conversion: tokenizers' files and quantization."""

import abc
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Protocol


class CheckpointFiles(Protocol):
    """A checkpoint's small files. One that is damaged raises a `ConversionError` that names it."""

    @property
    def folder(self) -> Path: ...

    @property
    def config(self) -> Mapping[str, Any]:
        """config.json, with a nested language model's settings at its top level."""

    def read_bytes(self, name: str) -> bytes: ...

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""

    def interpreting(self, name: str) -> AbstractContextManager[None]:
        """Report a KeyError, a ValueError or the like as a fault of this file."""


class TokenizerConverter(abc.ABC):
    """Converts a kind of tokenizer from a checkpoint's files to GGUF metadata."""

    files: ClassVar[tuple[str, ...]] = ()
    """The files that it reads. They are downloaded, and a change to one converts anew."""

    @abc.abstractmethod
    def convert(self, checkpoint: CheckpointFiles, vocab_size: int) -> dict[str, Any] | None:
        """The keys without `tokenizer.ggml.`: `model`, all `vocab_size` `tokens`, and others.

        A `chat_template`, which may be a template's name, serves if the checkpoint has none.
        None means that the files are not of its kind. A `ConversionError` is shown to the user
        only if no other converter takes them.
        """


class QuantRules:
    """A model family's exceptions to the choice of tensor types in mixes such as Q4_K_M."""

    rules: ClassVar[Mapping[str, Sequence[tuple[str, str, str]]]] = {}
    """For a tensor's role: the mixes, the conditions that must all hold, and the type or "bulk".

    The first that applies wins, and they come before core's. docs/plugins.md lists the words.
    """
    pinned: ClassVar[Mapping[str, str]] = {}
    """Regular expressions for tensors' names, each with the type that those have in every mix."""

    @classmethod
    def is_70b(cls, *, layers: int, heads: int, kv_heads: int) -> bool:
        """Whether llama-quantize takes it for a 70B model, whose value matrices get more bits."""
        return False
