import random

import pytest

from llamaloom.errors import InputError
from tests.tokenizers_.helpers import assert_agrees_with_llama_cpp, awkward_texts, build, decode

pytestmark = pytest.mark.usefixtures("either_path")

SAMPLES = awkward_texts(300, extra=["\udcff", "\udc80", "\\x41", "\\n"])


@pytest.fixture(scope="module")
def pieces():
    """Every byte, and stretches of the samples that may start or end inside a character."""
    generator, data = random.Random(0), "".join(SAMPLES).encode(errors="surrogateescape")
    starts = generator.sample(range(len(data) - 9), 2000)
    stretches = (data[start : start + generator.randrange(2, 9)] for start in starts)
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *stretches]))


def spellings(pieces):
    return [repr(piece)[2:-1] for piece in pieces]


def test_the_longest_token_is_taken_and_any_bytes_survive(pieces):
    tokenizer = build(model="rwkv", tokens=spellings(pieces))
    ids = {piece: token for token, piece in enumerate(pieces)}
    for text in SAMPLES:
        data = rest = text.encode(errors="surrogateescape")
        expected = []
        while rest:
            longest = max((rest[:size] for size in range(9) if rest[:size] in ids), key=len)
            expected.append(ids[longest])
            rest = rest[len(longest) :]
        assert tokenizer.encode(text) == expected
        assert decode(tokenizer, expected) == data


def test_a_byte_without_a_token_is_unknown_or_an_error():
    assert build(model="rwkv", tokens=["?", "a"], unknown_token_id=0).encode("ab") == [1, 0]
    with pytest.raises(InputError, match="no token for the byte 0x62"):
        build(model="rwkv", tokens=["a"]).encode("ab")


@pytest.mark.peer
def test_it_agrees_with_llama_cpp(pieces, tmp_path):
    keys = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": spellings(pieces)}
    assert_agrees_with_llama_cpp(keys, tmp_path, SAMPLES)
