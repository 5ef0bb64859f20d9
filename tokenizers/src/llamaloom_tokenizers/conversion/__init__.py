"""Converts the tokenizers that transformers saves: tokenizer.json and tokenizer.model."""

from typing import Any

from llamaloom.hookspecs import CheckpointFiles, TokenizerConverter, TokenSink

from .definition import (
    from_byte_fallback,
    from_byte_level,
    from_wordpiece,
    is_byte_level,
    is_wordpiece,
)
from .sentencepiece import from_sentencepiece
from .unigram import from_unigram, is_unigram

_DEFINITION, _MODEL = "tokenizer.json", "tokenizer.model"


class TransformersConverter(TokenizerConverter):
    """The converter of BPE, WordPiece, Unigram and SentencePiece tokenizers."""

    files = (_DEFINITION, _MODEL)

    def convert(self, checkpoint: CheckpointFiles, tokens: TokenSink) -> dict[str, Any] | None:
        keys = _read_vocabulary(checkpoint, tokens)
        if keys and keys["model"] == "llama":
            tokens.raw_spaces = True
            prefix = checkpoint.read_json("tokenizer_config.json").get("add_prefix_space")
            if isinstance(prefix, bool):
                keys["add_space_prefix"] = prefix
        return keys


def _read_vocabulary(checkpoint: CheckpointFiles, tokens: TokenSink) -> dict[str, Any] | None:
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
