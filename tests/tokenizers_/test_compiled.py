"""The compiled loops against the Python ones."""

import ctypes
import gc
import math
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamaloom.errors import InputError, PluginError
from llamaloom.modelfile import TokenKind
from llamaloom_tokenizers import base, library
from llamaloom_tokenizers.compiled import Algorithm, Encoder, Table
from llamaloom_tokenizers.gemma4 import VARIANTS
from llamaloom_tokenizers.packing import pack
from tests.tokenizers_.helpers import (
    CORPUS_VOCABULARIES,
    PATHS,
    awkward_texts,
    build,
    load,
    small_bpe,
    take_path,
)

ALGORITHMS = ["bert", "gemma4", "gpt2", "llama", "rwkv", "t5"]
# The two escapes spell é if they meet, but are not that character.
CHARACTERS = "aaabbA. ▁\n\0é한🦙\U0010ffff\udcc3\udca9\udcff"
BYTE_LEVEL = "aaabbA. ĠĊĀÃ©ÿíķľ"


def outcomes(tokenizer, texts, monkeypatch):
    """For each path, each text's tokens or the message of its error."""

    def outcome(text):
        try:
            return tokenizer.encode(text, special=True)
        except InputError as error:
            return str(error)

    for path in PATHS:
        take_path(monkeypatch, path)
        yield [*map(outcome, texts)]


def odd_vocabulary(model, generator):
    """With gaps, repeats, empty and huge tokens, ties, infinite scores and broken merges."""
    characters = BYTE_LEVEL if model == "gpt2" else CHARACTERS
    lengths = generator.choices([0, 1, 1, 1, 2, 2, 3, 4], k=generator.choice([3, 30, 300]))
    tokens = ["".join(generator.choices(characters, k=length)) for length in lengths]
    tokens += ["a" * 300, "\n\n\n", "▁a"]
    merges = [f"{t[:i]} {t[i:]}" for t in tokens for i in range(min(len(t), 4))] + ["", "a b a"]
    generator.shuffle(merges)
    if model == "rwkv":
        tokens = [repr(token.encode(errors="surrogateescape"))[2:-1] for token in tokens]
    kinds = generator.choices(list(TokenKind)[:5], [60, 1, 2, 1, 2], k=len(tokens))
    values = generator.sample(range(256), generator.choice([0, 200, 256]))
    tokens += [f"<0x{byte:02X}>" for byte in values]
    scores = [0, -1, -1, -2.5, -0.1, -0.2, -0.3, 3, *generator.choice([[], [math.inf, -math.inf]])]
    keys = {
        "model": model,
        "tokens": tokens,
        "token_type": kinds + [TokenKind.BYTE] * len(values),
        "scores": generator.choices(scores, k=len(tokens)),
        "merges": merges,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "unknown_token_id": generator.choice([-1, 1]),
    }
    for key in ("add_space_prefix", "remove_extra_whitespaces", "normalizer.lowercase"):
        keys[key] = generator.random() < 0.5
    if model == "gpt2":
        keys["pre"] = generator.choice(["default", "llama-bpe", "qwen2", "bloom"])
    elif model == "gemma4":
        keys |= {"model": "gpt2", "pre": generator.choice(list(VARIANTS))}
    return keys


@pytest.mark.parametrize("model", ALGORITHMS)
def test_both_paths_agree_on_odd_vocabularies(model, monkeypatch):
    generator = random.Random(0)
    for _ in range(60):
        keys = odd_vocabulary(model, generator)
        fragments = [*CHARACTERS, *generator.choices(keys["tokens"], k=9), "\n\n\n"]
        lengths = [0, 1, 2, *generator.choices(range(60), k=20)]
        texts = ["".join(generator.choices(fragments, k=length)) for length in lengths]
        texts += ["a" * size for size in (100, 101, 700)]
        plain, compiled = outcomes(build(**keys), texts, monkeypatch)
        assert compiled == plain, keys


@pytest.mark.parametrize("name", [*CORPUS_VOCABULARIES, "bert-bge"])
def test_both_paths_agree_on_awkward_text_and_any_bytes(corpus, name, monkeypatch):
    tokenizer, generator = load(corpus / "vocabs" / f"ggml-vocab-{name}.gguf"), random.Random(0)
    special = [tokenizer.vocabulary.tokens[token] for token in sorted(tokenizer.control_tokens)]
    texts = awkward_texts(300, extra=["\udcff", "\udc80", *special[:3]])
    texts += [generator.randbytes(size).decode(errors="surrogateescape") for size in range(200)]
    codes = [*range(0, 0xD800, 7), *range(0xE000, 0x110000, 211)]
    texts += ["".join(texts), "".join(map(chr, codes)), "thequickbrownfox" * 2000, " " * 5000]
    plain, compiled = outcomes(tokenizer, texts, monkeypatch)
    assert compiled == plain


def test_tables_are_built_once_longer_texts_add_up_and_are_freed_with_the_tokenizer():
    tokenizer = small_bpe()
    for _ in range(2 * base.COMPILE_AFTER // base.SHORT_TEXT):
        tokenizer.encode("a" * (base.SHORT_TEXT - 1))
    tokenizer.encode("a" * (base.COMPILE_AFTER // 2))
    assert tokenizer._encoder is None
    tokenizer.encode("a" * (base.COMPILE_AFTER // 2))
    encoder = weakref.ref(tokenizer._encoder)
    tokenizer.encode("a" * base.COMPILE_AFTER)
    assert tokenizer._encoder is encoder()
    del tokenizer
    gc.collect()
    assert encoder() is None


def test_threads_share_a_tokenizer_from_its_first_text(corpus, monkeypatch):
    path, samples = corpus / "vocabs" / "ggml-vocab-llama-spm.gguf", awkward_texts(1000)
    texts = ["".join(samples[start:]) for start in range(16)]
    expected, _ = outcomes(load(path), texts, monkeypatch)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(load(path).encode, texts)) == expected


def test_tokens_that_do_not_fit_are_not_written():
    encoder = Encoder(Algorithm.RWKV, Table(pack(["a"]), [7], prefixes=True))
    tokens, edges = np.zeros(4, np.int32), np.zeros(3, np.int64)
    arguments = map(ctypes.byref, (encoder, library.Texts(pack(["aa", "aa"]))))
    assert not library.library().loom_encode(*arguments, tokens.ctypes.data, 3, edges.ctypes.data)
    assert tokens.tolist() == [7, 7, 0, 0]


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    library.library.cache_clear()
    with pytest.raises(PluginError, match="Install llamaloom-tokenizers again"):
        small_bpe().encode("a" * base.COMPILE_AFTER)
