"""Small vocabularies, and text that tends to split badly."""

import random

import numpy as np

from llamaloom.modelfile import ModelFile, TokenKind, Vocabulary
from llamaloom.plugins import installed_plugins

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


def build(**keys):
    """A tokenizer from keys that are named without `tokenizer.ggml.`."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return _tokenizer(Vocabulary(metadata, source="test.gguf"))


def load(path, overrides=None):
    with ModelFile(path, overrides=overrides) as file:
        return _tokenizer(Vocabulary(file.metadata, source=path.name))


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
