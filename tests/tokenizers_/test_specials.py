import random

import numpy as np
import pytest

from llamaloom.modelfile import TokenKind
from tests.tokenizers_.helpers import build, from_keys, small_bpe, spell


@pytest.fixture(scope="module")
def tokenizer():
    return small_bpe(control=["<c>", ""], user_defined=["<u>", "ab", "bcd", "é é"])


def test_control_tokens_are_read_only_on_request(tokenizer):
    assert spell(tokenizer, tokenizer.encode("<c><u>")) == [*"<c>", "<u>"]
    assert spell(tokenizer, tokenizer.encode("<c><u>", special=True)) == ["<c>", "<u>"]


def test_control_tokens_are_written_only_on_request(tokenizer):
    control, user_defined = tokenizer.encode("<c>é é", special=True)
    assert tokenizer.piece(control) == b""
    assert tokenizer.piece(control, special=True) == b"<c>"
    assert tokenizer.piece(user_defined) == "é é".encode()


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ([(3, 4)], ["<c>", *"<c>", "<u>"]),
        ([(2, 4)], [*"<c><c>", "<u>"]),
        ([(0, 1), (5, 8)], [*"<c><c>", "<u>"]),
        ([(1, 1), (6, 99)], ["<c>", "<c>", *"<u>"]),
    ],
)
def test_a_literal_range_disarms_control_tokens_that_it_overlaps_and_others_within(
    tokenizer, literal, expected
):
    tokens = tokenizer.encode("<c><c><u>", special=True, literal=literal)
    assert spell(tokenizer, tokens) == expected


def test_literal_text_merges_with_its_neighbours():
    tokenizer = small_bpe(merges=["! <"], control=["<c>"])
    tokens = tokenizer.encode("!<c>", special=True, literal=[(1, 4)])
    assert spell(tokenizer, tokens) == ["!<", "c", ">"]


def test_the_longer_of_two_overlapping_tokens_wins(tokenizer):
    assert spell(tokenizer, tokenizer.encode("abcdab")) == ["a", "bcd", "ab"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({}, [" ", "<mask>", " ", "<s>", " "]),
        ({"general.name": "Phi-3 Mini"}, [" ", "<mask>", "<s>", " "]),
        ({"general.architecture": "nomic-bert-moe"}, ["<mask>", " ", "<s>", " "]),
    ],
)
def test_some_models_tokens_swallow_white_space(names, expected):
    keys = {"model": "rwkv", "tokens": [" ", "<mask>", "<s>"], "token_type": np.array([1, 3, 3])}
    tokenizer = from_keys(names | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert spell(tokenizer, tokenizer.encode(" <mask> <s> ", special=True)) == expected


def test_overlapping_tokens_are_found_as_a_plain_search_finds_them():
    def plain(text, spellings):
        if not text or not spellings:
            return list(text)
        first, *others = (plain(part, spellings[1:]) for part in text.split(spellings[0]))
        return first + [token for part in others for token in (spellings[0], *part)]

    generator = random.Random(0)
    for _ in range(50):
        spellings = ["".join(generator.choices("ab", k=length)) for length in (6, 5, 3, 2)]
        tokenizer = small_bpe(user_defined=spellings)
        text = "".join(generator.choices("ab", k=200))
        assert spell(tokenizer, tokenizer.encode(text)) == plain(text, spellings)


def test_well_known_endings_end_a_generation_and_are_control_tokens():
    tokenizer = small_bpe(
        normal=["<|eot_id|>"],
        user_defined=["<|im_end|>", "<|fim_prefix|>", "<|file_sep|>", "<think>"],
        eos_token_id=0,
        eot_token_id=1,
    )
    named = {"<|eot_id|>", "<|im_end|>", "<|file_sep|>"}
    assert set(spell(tokenizer, tokenizer.end_tokens)) == {"!", '"', *named}
    assert set(spell(tokenizer, tokenizer.control_tokens)) == {"<|fim_prefix|>", *named}
    assert spell(tokenizer, tokenizer.encode("<|im_end|>")) == [*"<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "others"),
    [("<|end|>", ["<|return|>", "<|call|>"]), ("</s>", ["<|tool_response>"])],
)
def test_some_endings_do_not_end_a_generation_in_some_families(name, others):
    alone, together = small_bpe(normal=[name]), small_bpe(normal=[name], control=others)
    assert name in spell(alone, alone.end_tokens)
    assert name not in spell(together, together.end_tokens)


def test_unused_and_undefined_tokens_have_no_text():
    tokenizer = build(model="gpt2", tokens=["a", "b"], token_type=np.array([TokenKind.UNUSED, 99]))
    assert tokenizer.piece(0, special=True) == tokenizer.piece(1, special=True) == b""
