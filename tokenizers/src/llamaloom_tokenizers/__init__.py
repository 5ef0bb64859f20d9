"""Tokenizers, each named by the `tokenizer.ggml.model` that it reads."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl


@hookimpl
def llamaloom_tokenizers() -> Iterator[Spec]:
    yield Spec("bert", f"{__name__}.wordpiece:WordPieceTokenizer")
    yield Spec("gpt2", f"{__name__}.bpe:BytePairTokenizer")
    yield Spec("llama", f"{__name__}.sentencepiece:SentencePieceTokenizer")
