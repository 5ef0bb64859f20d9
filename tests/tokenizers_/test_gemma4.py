import random

import pytest

from llamaloom_tokenizers.gemma4 import VARIANTS
from tests.convert import tokenizer_files as files
from tests.convert.helpers import TEXTS
from tests.tokenizers_.helpers import (
    assert_agrees_with_llama_cpp,
    awkward_texts,
    converted_keys,
    decode,
    from_keys,
)

pytestmark = pytest.mark.usefixtures("either_path")

SAMPLES = awkward_texts(500, extra=[*TEXTS, "<bos>", "<eos>", "<0x0A>", "▁"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return files.save_gemma(folder), converted_keys(folder, files.VOCAB_SIZE)


def test_a_converted_model_agrees_with_hugging_face(model):
    reference, keys = model
    assert keys["tokenizer.ggml.model"] == "gemma4"
    ours = from_keys(keys)
    for text in SAMPLES:
        assert ours.encode(text, special=True) == reference.encode(text).ids, text


def test_any_bytes_survive_a_round_trip(model):
    tokenizer, generator = from_keys(model[1]), random.Random(0)
    for _ in range(300):
        data = generator.randbytes(generator.randrange(60))
        assert decode(tokenizer, tokenizer.encode(data.decode(errors="surrogateescape"))) == data


def test_bos_is_added_whatever_the_file_says(model):
    assert from_keys(model[1] | {"tokenizer.ggml.add_bos_token": False}).adds_bos


@pytest.mark.peer
@pytest.mark.parametrize("scheme", ["never", "first"])
@pytest.mark.parametrize("pre", [None, *VARIANTS])
def test_each_variant_agrees_with_llama_cpp(model, tmp_path, pre, scheme):
    changes = {"metaspace.prepend_scheme": scheme, "add_bos_token": False}
    changes |= {"model": "gpt2", "pre": pre} if pre else {}
    keys = model[1] | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    # No merge leads to it, so it shows which variants take a run of line breaks whole.
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], "\n\n\n"]
    keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"], 1]
    del keys["tokenizer.ggml.scores"]
    assert_agrees_with_llama_cpp(keys, tmp_path, SAMPLES)
