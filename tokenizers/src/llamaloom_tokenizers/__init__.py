"""Tokenizers, each named by the `tokenizer.ggml.model` that it reads, and their conversion."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_tokenizers() -> Iterator[Spec]:
    yield Spec("bert", f"{__name__}.wordpiece:WordPieceTokenizer")
    yield Spec("gemma4", f"{__name__}.gemma4:Gemma4Tokenizer")
    yield Spec("gpt2", f"{__name__}.bpe:BytePairTokenizer")
    yield Spec("llama", f"{__name__}.sentencepiece:SentencePieceTokenizer")
    yield Spec("rwkv", f"{__name__}.rwkv:RwkvTokenizer")
    yield Spec("t5", f"{__name__}.unigram:UnigramTokenizer")


@hookimpl
def llamaloom_tokenizer_converters() -> Iterator[Spec]:
    yield Spec("tekken", f"{__name__}.conversion.tekken:TekkenConverter")
    yield Spec("tiktoken", f"{__name__}.conversion.tiktoken:TiktokenConverter")
    yield Spec("transformers", f"{__name__}.conversion:TransformersConverter")
