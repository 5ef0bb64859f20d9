"""Small vocabularies, and text that tends to split badly."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np

from benchmarks.tokenizing import write_vocabulary
from llamaloom.convert.tokenizer import tokenizer_metadata
from llamaloom.modelfile import ModelFile, TokenKind, Vocabulary
from llamaloom.plugins import installed_plugins
from llamaloom_tokenizers import base

PATHS = ["plain", "compiled"]
CORPUS_VOCABULARIES = ["deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"]

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = [*map(chr, _VISIBLE), *map(chr, range(256, 256 + 256 - len(_VISIBLE)))]

# fmt: off
_FRAGMENTS = [
    " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\x0c", "\x1c", "\x85", "\xa0", "\u2003",
    "\u2028", "\u3000", "\u200b", "\u200d", "\ufeff", "\x00", "\x7f", "the", " quick", "Hello",
    "WORLD", "camelCase", "HTTPServer", "x_1", "a", "I", "'s", "'T", "'re", "'LL", "'vE", "'d", "'",
    "’s", "0", "7", "42", "123", "12345678", "3.14", "٣٤", "²", "Ⅷ", ".", ",", "!?", "...", "/",
    "//", "-", "(", ")", "[", "]", "{}", "<", ">", "|", "$", "+=", "^~", "`", "\\", '"', "#", "@",
    "€", "…", "。", "，", "é", "e\u0301", "Éß", "ǅ", "ſ", "Привет", "ελλάδα", "مرحبا", "नमस्ते",
    "ภาษา", "中文", "日本語のカナ", "한국어", "🦙", "👩‍👩‍👧", "🇫🇷", "𝒳",
]
# fmt: on


def awkward_texts(count, *, extra=()):
    generator = random.Random(0)
    fragments = [*_FRAGMENTS, *extra]
    return ["".join(generator.choices(fragments, k=generator.randrange(24))) for _ in range(count)]


def take_path(monkeypatch, path):
    """Every text then goes that way, whatever its length."""
    monkeypatch.setattr(base, "SHORT_TEXT", {"plain": 1 << 60, "compiled": 0}[path])
    monkeypatch.setattr(base, "COMPILE_AFTER", 0)


def build(**keys):
    """A tokenizer from keys that are named without `tokenizer.ggml.`."""
    return from_keys({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def load(path, overrides=None):
    with ModelFile(path, overrides=overrides) as file:
        return _tokenizer(Vocabulary(file.metadata, source=path.name))


def from_hub(repository):
    """A real model's folder, with only what its tokenizer needs."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=["tokenizer*", "config.json"]))


def converted_keys(folder, size=None):
    config = {} if size else json.loads((folder / "config.json").read_text())
    return tokenizer_metadata(folder, config, size or config["vocab_size"])


def from_keys(metadata):
    """A list of numbers becomes an array, as it does on its way through a file."""
    numbers = [key for key in metadata if key.endswith((".token_type", ".scores"))]
    metadata = metadata | {key: np.asarray(metadata[key]) for key in numbers}
    return _tokenizer(Vocabulary(metadata, source="test.gguf"))


def framed(tokenizer, tokens):
    return [tokenizer.bos] * tokenizer.adds_bos + tokens + [tokenizer.eos] * tokenizer.adds_eos


def assert_agrees_with_llama_cpp(metadata, folder, texts):
    import llama_cpp

    path = write_vocabulary(folder / "vocabulary.gguf", metadata)
    ours = load(path)
    with contextlib.closing(llama_cpp.Llama(str(path), vocab_only=True, verbose=False)) as peer:
        vocab = llama_cpp.llama_model_get_vocab(peer.model)
        for text in texts:
            data = text.encode(errors="surrogateescape")
            for parse in (True, False):
                expected = peer.tokenize(data, add_bos=True, special=parse)
                assert framed(ours, ours.encode(text, special=parse)) == expected, text
        buffer = bytes(1024)
        for token in range(0, len(ours.vocabulary.tokens), 7):
            size = llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
            assert ours.piece(token, special=True) == buffer[:size]


def small_bpe(*, merges=(), normal=(), control=(), user_defined=(), **keys):
    """Every byte, what the merges make, and the given tokens."""
    merges = [*merges, "z z"]
    normal = [*ALPHABET, *dict.fromkeys(merge.replace(" ", "") for merge in merges), *normal]
    kinds = (
        [TokenKind.NORMAL] * len(normal)
        + [TokenKind.CONTROL] * len(control)
        + [TokenKind.USER_DEFINED] * len(user_defined)
    )
    defaults = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*normal, *control, *user_defined],
        "token_type": np.array(kinds),
        "merges": merges,
    }
    return build(**defaults | keys)


def spell(tokenizer, tokens):
    return [tokenizer.vocabulary.tokens[token] for token in tokens]


def decode(tokenizer, tokens):
    return b"".join(tokenizer.piece(token, special=True) for token in tokens)


def _tokenizer(vocabulary):
    return installed_plugins().tokenizers.load(vocabulary.algorithm)(vocabulary)
