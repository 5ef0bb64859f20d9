import random

import numpy as np
import pytest

from llamaloom.errors import InputError, ModelFileError, UnsupportedError
from llamaloom.modelfile import TokenKind
from llamaloom_tokenizers import base, splitting
from llamaloom_tokenizers.cutting import Cutter
from llamaloom_tokenizers.merging import merge
from llamaloom_tokenizers.packing import pack
from llamaloom_tokenizers.pretokenizers import PRETOKENIZERS
from tests.tokenizers_.helpers import (
    awkward_texts,
    build,
    decode,
    load,
    small_bpe,
    spell,
    take_path,
)


def small_sentencepiece(pieces, **keys):
    """Earlier pieces merge first. There are no byte tokens."""
    tokens = ["<unk>", "<s>", "</s>", *pieces]
    kinds = [TokenKind.UNKNOWN, *[TokenKind.CONTROL] * 2, *[TokenKind.NORMAL] * len(pieces)]
    defaults = {"token_type": np.array(kinds), "scores": -np.arange(len(tokens))}
    return build(model="llama", tokens=tokens, **defaults | keys)


def test_merging_agrees_with_a_plain_search():
    generator = random.Random(0)

    class Ranks(dict):
        def get(self, key, default=None):
            order = self.setdefault(key, generator.choice([None, 0, 1, 2, 3]))
            return default if order is None else order

    for _ in range(500):
        ranks, joint = Ranks(), generator.choice(["", " "])
        word = "".join(generator.choices("abc", k=generator.randrange(100)))
        symbols = list(word)
        while pairs := [
            (order, i)
            for i in range(len(symbols) - 1)
            if (order := ranks.get(joint.join(symbols[i : i + 2]))) is not None
        ]:
            _, i = min(pairs)
            symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
        assert merge(word, ranks, joint) == symbols


def test_a_long_word_takes_a_linear_number_of_lookups():
    lookups = []

    class Ranks(dict):
        def get(self, key, default=None):
            lookups.append(key)
            return super().get(key, default)

    ranks = Ranks({"a a": 1, "aa aa": 2, "aaaa aaaa": 4})
    assert merge("a" * 80_000, ranks, " ") == ["a" * 8] * 10_000
    assert len(lookups) < 3 * 80_000


def test_cuts_fall_only_where_no_token_could_lie():
    generator = random.Random(0)
    for _ in range(50):
        spellings = ["".join(generator.choices("ab▁\0\udcff🦙", k=3)) for _ in range(4)]
        texts = ["".join(generator.choices([*spellings, *"abc"], k=k)) for k in (9, 0, 1, 9)]
        for text, words in zip(texts, Cutter(pack(spellings)).cut(texts), strict=True):
            assert "".join(words) == text
            for spelling in spellings:
                assert sum(word.count(spelling) for word in words) == text.count(spelling)
    assert Cutter(pack(["", "ab", "b", ""])).cut(["abba", "b"]) == [["ab", "b", "a"], ["b"]]


@pytest.mark.parametrize("name", {rules.patterns: n for n, rules in PRETOKENIZERS.items()}.values())
def test_long_and_short_texts_are_split_alike(name, monkeypatch):
    whole = "".join(awkward_texts(200, extra=["\udcff", " " * 40]))
    texts = whole, whole.encode("ascii", "ignore").decode()
    monkeypatch.setattr(splitting, "LONG_TEXT", 1 << 30)
    expected = [PRETOKENIZERS[name].split(text) for text in texts]
    monkeypatch.setattr(splitting, "LONG_TEXT", 0)
    assert [PRETOKENIZERS[name].split(text) for text in texts] == expected


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
@pytest.mark.usefixtures("either_path")
def test_any_bytes_survive_a_round_trip(corpus, name):
    tokenizer = load(corpus / "vocabs" / f"ggml-vocab-{name}.gguf")
    generator = random.Random(0)
    samples = [generator.randbytes(generator.randrange(1, 60)) for _ in range(300)]
    samples += [text.encode() for text in awkward_texts(300, extra=["<s>", "<0x0A>"]) if text]
    for data in samples:
        tokens = tokenizer.encode(data.decode(errors="surrogateescape"))
        assert decode(tokenizer, tokens) == b" " * tokenizer.adds_space + data


@pytest.mark.parametrize("name", PRETOKENIZERS)
@pytest.mark.usefixtures("either_path")
def test_no_pretokenizer_loses_text(name):
    tokenizer = small_bpe(pre=name)
    for text in awkward_texts(30, extra=["\udcff", "\udc80"]):
        assert decode(tokenizer, tokenizer.encode(text)) == text.encode(errors="surrogateescape")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("default", ["I", "'", "M", " fooBar", " ", "123", "45", "!", "\n", "\n", "x"]),
        ("gpt-2", ["I", "'", "M", " fooBar", " 12345", "!", "\n", "\n", "x"]),
        ("llama-bpe", ["I", "'M", " fooBar", " ", "123", "45", "!\n\n", "x"]),
        ("qwen2", ["I", "'M", " fooBar", " ", *"12345", "!\n\n", "x"]),
        ("tekken", ["I", "'M", " foo", "Bar", " ", *"12345", "!\n\n", "x"]),
        ("gpt-4o", ["I'M", " foo", "Bar", " ", "123", "45", "!\n\n", "x"]),
    ],
)
def test_words(name, words):
    assert PRETOKENIZERS[name].split("I'M fooBar 12345!\n\nx") == words


def test_a_missing_pretokenizer_is_the_default_one():
    tokenizer = build(model="gpt2", tokens=["1", "11", "1111"], merges=["1 1", "11 11"])
    assert spell(tokenizer, tokenizer.encode("1111")) == ["11", "1", "1"]


def test_an_unknown_pretokenizer_is_named():
    with pytest.raises(UnsupportedError, match=r"test\.gguf.*'qwen22'.*Did you mean 'qwen2'"):
        small_bpe(pre="qwen22")


@pytest.mark.parametrize(("name", "expected"), [("llama-bpe", ["abc"]), ("qwen2", ["a", "b", "c"])])
@pytest.mark.usefixtures("either_path")
def test_only_some_models_take_a_word_that_no_merge_leads_to(name, expected):
    tokenizer = small_bpe(pre=name, normal=["abc"])
    assert spell(tokenizer, tokenizer.encode("abc")) == expected


@pytest.mark.usefixtures("either_path")
def test_a_repeated_merge_keeps_its_first_rank():
    tokenizer = small_bpe(merges=["a b", "b c", "a b"])
    assert spell(tokenizer, tokenizer.encode("abc")) == ["ab", "c"]


@pytest.mark.usefixtures("either_path")
def test_merges_that_lead_to_no_token_fall_back_to_bytes():
    tokenizer = build(model="gpt2", tokens=["a", "b"], merges=["a b", "nonsense", ""])
    assert tokenizer.encode("abc") == [0, 1]


@pytest.mark.usefixtures("either_path")
def test_a_byte_with_no_token_is_dropped_and_keeps_its_neighbours_apart():
    tokenizer = build(model="gpt2", tokens=["a", "b", "ab"], merges=["a b"])
    assert tokenizer.encode("axbab") == [0, 1, 2]


def test_a_normal_token_outside_the_byte_alphabet_is_plain_text():
    assert build(model="gpt2", tokens=["é 中"], merges=["a b"]).piece(0) == "é 中".encode()


@pytest.mark.usefixtures("either_path")
def test_sentencepiece_merges_across_a_space_where_a_token_does():
    tokenizer = small_sentencepiece(["]▁", "▁b", "▁", "]", "a", "b"], add_space_prefix=False)
    assert spell(tokenizer, tokenizer.encode("] ba b")) == ["]▁", "b", "a", "▁b"]


@pytest.mark.usefixtures("either_path")
def test_sentencepiece_puts_a_space_after_each_special_token():
    tokenizer = small_sentencepiece(["▁a", "▁", "a"])
    assert spell(tokenizer, tokenizer.encode("a<s>a", special=True)) == ["▁a", "<s>", "▁a"]
    assert tokenizer.encode("") == []


@pytest.mark.usefixtures("either_path")
def test_sentencepiece_without_byte_tokens_gives_the_unknown_token():
    tokenizer = small_sentencepiece(["▁", "a"])
    assert spell(tokenizer, tokenizer.encode("a中")) == ["▁", "a", "<unk>"]


@pytest.mark.usefixtures("either_path")
def test_merging_never_makes_a_control_token():
    tokenizer = small_sentencepiece(["<s", "<", "s", ">"], add_space_prefix=False)
    assert spell(tokenizer, tokenizer.encode("<s>")) == ["<s", ">"]


def test_defaults_of_a_file_that_says_nothing():
    def defaults(t):
        return t.bos, t.eos, t.adds_bos, t.adds_eos, t.adds_space

    assert defaults(small_sentencepiece(["a"])) == (1, 2, True, False, True)
    assert defaults(small_bpe()) == (11, 11, False, False, False)
    assert small_bpe(pre="llama-bpe").adds_bos
    assert not small_bpe(pre="llama-bpe", add_bos_token=False).adds_bos


def test_the_word_cache_is_bounded(monkeypatch):
    take_path(monkeypatch, "plain")
    monkeypatch.setattr(base, "CACHED_WORDS", 10)
    tokenizer = small_bpe()
    text = " ".join(map(str, range(100))) + " " + "a" * 1000
    assert decode(tokenizer, tokenizer.encode(text)) == text.encode()
    assert 0 < len(tokenizer._cache) <= 10
    assert max(map(len, tokenizer._cache)) <= base.CACHED_WORD_LENGTH


@pytest.mark.usefixtures("either_path")
def test_changing_a_result_does_not_change_the_next():
    tokenizer = small_bpe()
    tokenizer.encode("a").append(0)
    assert spell(tokenizer, tokenizer.encode("a")) == ["a"]


def test_a_lone_surrogate_is_refused():
    with pytest.raises(InputError, match=r"U\+D83E at character 2"):
        small_bpe().encode("ab\ud83e")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "gpt2"}, "merges is missing"),
        ({"model": "gpt2", "merges": np.arange(3)}, "merges is not an array of strings"),
        ({"model": "gpt2", "merges": ["a b"], "pre": 7}, "pre is not of the type str"),
        ({"model": "gpt2", "merges": ["a b"], "add_bos_token": True}, "bos_token_id names no"),
        ({"model": "gemma4", "bos_token_id": 0}, "merges is missing"),
        (
            {"model": "gemma4", "bos_token_id": 0, "metaspace.prepend_scheme": "always"},
            "scheme is 'always'",
        ),
        ({"model": "gpt2", "merges": ["a b"], "metaspace.prepend_scheme": "first"}, "not apply"),
        ({"model": "rwkv", "tokens": ["a", r"\x4"]}, "broken escape"),
        ({"model": "t5", "tokens": ["a", "b"]}, "unknown_token_id names no"),
        ({"model": "t5", "scores": np.array([0, np.nan, 0])}, "scores holds NaN"),
        ({"model": "t5", "precompiled_charsmap": np.arange(9)}, "is not an array of bytes"),
        ({"token_type": np.array([1, 1, 6])}, "byte token 2 as 'ab'"),
        ({"scores": np.array([0, np.nan, 0])}, "scores holds NaN"),
        ({"eot_token_id": "two"}, "eot_token_id is not of the type int"),
    ],
)
def test_a_damaged_vocabulary_is_refused(keys, message):
    with pytest.raises(ModelFileError, match=rf"test\.gguf.*{message}"):
        build(**{"model": "llama", "tokens": ["a", "b", "ab"]} | keys)
