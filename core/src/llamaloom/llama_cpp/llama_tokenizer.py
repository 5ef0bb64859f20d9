"""Tokenizers for the `tokenizer` argument of `Llama`."""

import abc
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..api.input_processor import as_text
from ..compat import llama as native
from ..errors import UnsupportedError

__all__ = ["BaseLlamaTokenizer", "LlamaHFTokenizer", "LlamaTokenizer"]


class BaseLlamaTokenizer(abc.ABC):
    """The interface of the `tokenizer` argument."""

    @abc.abstractmethod
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]: ...

    @abc.abstractmethod
    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """What `tokens` add to the text of `prev_tokens`."""


class LlamaTokenizer(native.LlamaTokenizer, BaseLlamaTokenizer):
    """A GGUF model's own tokenizer."""

    @classmethod
    def from_ggml_file(cls, path: str) -> "LlamaTokenizer":
        return cls(native.Llama(path, vocab_only=True))


class LlamaHFTokenizer(BaseLlamaTokenizer):
    """A tokenizer of transformers."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str) -> "LlamaHFTokenizer":
        try:
            transformers = import_module("transformers")
        except ImportError as error:
            raise UnsupportedError("LlamaHFTokenizer needs `pip install transformers`.") from error
        return cls(transformers.AutoTokenizer.from_pretrained(pretrained_model_name_or_path))

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return list(
            self.hf_tokenizer.encode(
                as_text(text), add_special_tokens=add_bos, split_special_tokens=not special
            )
        )

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        def decode(some: Sequence[int]) -> str:
            return str(self.hf_tokenizer.decode(list(some), skip_special_tokens=not special))

        if prev_tokens is None:
            return decode(tokens).encode()
        # A character that is not complete yet decodes as U+FFFD, and waits for its last token.
        before, after = (decode(t).rstrip("\ufffd") for t in (prev_tokens, [*prev_tokens, *tokens]))
        return after[len(before) :].encode()
