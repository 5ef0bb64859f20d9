import re

import pytest

from llamaloom.errors import InputError, ModelNotFoundError
from llamaloom.hub.names import choose, split_quant
from llamaloom.hub.records import cache_name

FILES = [
    "README.md",
    "big/m-Q6_K-00001-of-00002.gguf",
    "big/m-Q6_K-00002-of-00002.gguf",
    "Q5_K_S/model.gguf",
    "imatrix-Q3_K.gguf",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q2_K_XL.gguf",
    "m.q8_0.gguf",
    "m_Q4_0.gguf",
    "mmproj-m-F16.gguf",
]


def chosen(files, quant=None, filename=None):
    return choose(files, quant, filename, source="It")


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("Q8_0", ["m.q8_0.gguf"]),
        ("BF16", ["m-BF16.gguf"]),
        ("Q4_0", ["m_Q4_0.gguf"]),
        ("UD-Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("Q5_K_S", ["Q5_K_S/model.gguf"]),
        ("Q6_K", FILES[1:3]),
    ],
)
def test_a_quantization_picks_its_file(quant, expected):
    assert chosen(FILES, quant) == expected


@pytest.mark.parametrize("quant", ["Q4_K", "F16", "Q4_XS", "K_M", "Q3_K", "Q8.0"])
def test_part_of_a_tag_or_a_companion_file_is_no_match(quant):
    with pytest.raises(ModelNotFoundError, match=rf"{quant}\. It has: .*m-Q4_K_M\.gguf"):
        chosen(FILES, quant)


def test_the_default_is_q4_k_m_then_q8_0_then_the_first():
    assert chosen(["a-F16.gguf", "b-Q8_0.gguf"]) == ["b-Q8_0.gguf"]
    assert chosen(["z-Q2_K.gguf", "a-mmproj-Q8_0.gguf", "b-F16.gguf"]) == ["b-F16.gguf"]


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        ("mmproj-m-F16.gguf", ["mmproj-m-F16.gguf"]),
        ("*F16.gguf", ["m-BF16.gguf"]),
        ("*Q6_K*", FILES[1:3]),
        ("big/m-Q6_K-00002-of-00002.gguf", FILES[1:3]),
        ("model.gguf", ["Q5_K_S/model.gguf"]),
    ],
)
def test_a_file_name_may_be_a_pattern(filename, expected):
    assert chosen(FILES, filename=filename) == expected


def test_a_pattern_must_mean_one_gguf_file():
    with pytest.raises(InputError, match=r"several files .*m-IQ4_XS\.gguf, m-Q4_K_M\.gguf"):
        chosen(FILES, filename="*Q4*")
    with pytest.raises(ModelNotFoundError, match=r"'\*Q9\*'\. It has: .*m-BF16\.gguf"):
        chosen(FILES, filename="*Q9*")
    with pytest.raises(InputError, match="not a GGUF file"):
        chosen(["model.safetensors"], filename="model.*")


def test_a_tag_is_split_off_but_a_url_is_not():
    assert split_quant("a/b:q4_k_m") == ("a/b", "Q4_K_M")
    assert split_quant("https://host/a/b") == ("https://host/a/b", None)


def test_cache_names_are_safe_and_distinct():
    labels = ["a/b", "a--b", "A/B", "../..", "", "é\0\n", "\udc80", "x" * 500, "x" * 501]
    names = [cache_name(label, label) for label in labels]
    assert all(re.fullmatch(r"\w[\w.-]{,100}", name, re.ASCII) for name in names)
    assert len({name.lower() for name in names}) == len(labels)
