"""Converts the tokenizers that transformers saves: tokenizer.json and tokenizer.model."""

import abc
from typing import Any

from llamaloom.hookspecs import CheckpointFiles, TokenizerConverter

from .definition import (
    from_byte_fallback,
    from_byte_level,
    from_wordpiece,
    is_byte_level,
    is_wordpiece,
)
from .sentencepiece import from_sentencepiece
from .special import special_keys, stripping_keys
from .table import TokenTable
from .unigram import from_unigram, is_unigram

_DEFINITION, _MODEL = "tokenizer.json", "tokenizer.model"


class VocabularyConverter(TokenizerConverter):
    """A base for converters, which applies transformers' files of added and special tokens."""

    @abc.abstractmethod
    def read_vocabulary(
        self, checkpoint: CheckpointFiles, tokens: TokenTable
    ) -> dict[str, Any] | None:
        """Fill `tokens` and return the other keys, or None if the files are not of its kind."""

    def convert(self, checkpoint: CheckpointFiles, vocab_size: int) -> dict[str, Any] | None:
        table = TokenTable(vocab_size, checkpoint.folder)
        if (keys := self.read_vocabulary(checkpoint, table)) is None:
            return None
        # Each of these files says more about a token than the one before it.
        with checkpoint.interpreting("added_tokens.json"):
            for text, id in checkpoint.read_json("added_tokens.json").items():
                table.add(id, text, special=False)
        with checkpoint.interpreting(_DEFINITION):
            definition = checkpoint.read_json(_DEFINITION)
            for token in definition.get("added_tokens") or []:
                table.add(token["id"], token["content"], special=token.get("special", False))
            keys |= stripping_keys(definition, vocab_size)
        with checkpoint.interpreting("tokenizer_config.json"):
            added = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
            for id, token in added.items():
                table.add(int(id), token["content"], special=token.get("special", False))
        return special_keys(checkpoint, table) | keys | table.to_gguf()


class TransformersConverter(VocabularyConverter):
    """The converter of BPE, WordPiece, Unigram and SentencePiece tokenizers."""

    files = (_DEFINITION, _MODEL)

    def read_vocabulary(
        self, checkpoint: CheckpointFiles, tokens: TokenTable
    ) -> dict[str, Any] | None:
        keys = _read_model(checkpoint, tokens)
        if keys and keys["model"] == "llama":
            tokens.raw_spaces = True
            prefix = checkpoint.read_json("tokenizer_config.json").get("add_prefix_space")
            if isinstance(prefix, bool):
                keys["add_space_prefix"] = prefix
        return keys


def _read_model(checkpoint: CheckpointFiles, tokens: TokenTable) -> dict[str, Any] | None:
    path, model = checkpoint.folder / _DEFINITION, checkpoint.folder / _MODEL
    definition = checkpoint.read_json(_DEFINITION)
    with checkpoint.interpreting(_DEFINITION):
        # Beside a byte-level tokenizer.json, tokenizer.model is not SentencePiece but tiktoken.
        if is_byte_level(definition):
            return from_byte_level(definition, tokens, path)
        if is_wordpiece(definition):
            return from_wordpiece(definition, tokens, path)
        if is_unigram(definition):
            return from_unigram(definition, tokens, path)
        if not model.exists():
            return from_byte_fallback(definition, tokens, path) if definition else None
    with checkpoint.interpreting(_MODEL):
        return from_sentencepiece(checkpoint.read_bytes(_MODEL), tokens, model)
