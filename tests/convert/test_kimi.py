"""The forms that Kimi K2.5 is published in: INT4 weights, and tiktoken's vocabulary."""

import base64
import json

import numpy as np
import pytest
from gguf import TokenType

from llamaloom import Engine
from llamaloom.errors import ConversionError
from tests.convert.helpers import TEXTS, edit_json, edit_tensors

UP = "model.layers.0.mlp.up_proj.weight"
SCHEME = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CODE = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}


def save_int4(folder, **scheme):
    """Packs one matrix as compressed-tensors does, and returns the values that it stands for."""
    random = np.random.default_rng(0)
    levels, scales = random.integers(-8, 8, (96, 64)), random.random((96, 2), np.float32)
    words = ((levels + 8).reshape(96, 8, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32)

    def edit(tensors):
        tensors[f"{UP}_shape"] = np.array(tensors.pop(UP).shape, np.int32)
        tensors[f"{UP}_packed"], tensors[f"{UP}_scale"] = words.view(np.int32), scales

    edit_tensors(folder, edit)
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {"group_0": {"weights": SCHEME | scheme}}
    edit_json(folder / "config.json", quantization_config=settings)
    return levels.astype(np.float32) * scales.repeat(32, axis=1)


def test_int4_gives_each_level_times_its_scale(folder, convert):
    expected = save_int4(folder)
    np.testing.assert_array_equal(convert(folder).values("blk.0.ffn_up.weight"), expected)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"symmetric": False}, "already quantized"),
        ({"num_bits": 8}, "already quantized"),
        ({"actorder": "group"}, "already quantized"),
        ({"group_size": 48}, "no scales that fit"),
    ],
)
def test_other_packed_weights_are_refused(folder, convert, scheme, cause):
    save_int4(folder, **scheme)
    with pytest.raises(ConversionError, match=cause):
        convert(folder)


def save_tiktoken(folder, code):
    """The folder's own vocabulary in tiktoken's form, whose special tokens come last."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    texts = [*byte_of, *map("".join, model["merges"])]
    tokens = [base64.b64encode(bytes(map(byte_of.get, text))).decode() for text in texts]
    (folder / "tiktoken.model").write_text("".join(f"{t} {n}\n" for n, t in enumerate(tokens)))
    added = {len(texts) + n: {"content": t, "special": True} for n, t in enumerate(["[B]", "[E]"])}
    settings = {"auto_map": code, "added_tokens_decoder": added}
    edit_json(folder / "tokenizer_config.json", **settings, bos_token="[B]", eos_token="[E]")
    return texts, [" ".join(pair) for pair in model["merges"]]


def test_tiktokens_ranks_give_back_the_merges_that_were_trained(folder, convert, output):
    texts, merges = save_tiktoken(folder, CODE)
    keys = {k.removeprefix("tokenizer.ggml."): v for k, v in convert(folder).keys.items()}
    assert (keys["tokens"][: len(texts)], keys["merges"]) == (texts, merges)
    assert (keys["pre"], keys["add_bos_token"]) == ("kimi-k2", False)
    assert keys["eos_token_id"] == len(texts) + 1
    assert keys["token_type"][len(texts)] == TokenType.CONTROL
    with Engine(output, n_ctx=64) as engine:
        assert [engine.detokenize(engine.tokenize(text)) for text in TEXTS] == TEXTS


def test_a_tiktoken_file_of_another_tokenizer_is_refused(folder, convert):
    save_tiktoken(folder, {"AutoTokenizer": ["tokenization_other.Tokenizer", None]})
    with pytest.raises(ConversionError, match="tokenization_other"):
        convert(folder)
