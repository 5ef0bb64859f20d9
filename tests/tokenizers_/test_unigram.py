import random

import numpy as np
import pytest

from llamaloom.errors import ConversionError, ModelFileError
from tests.convert import tokenizer_files as files
from tests.convert.helpers import edit_json
from tests.tokenizers_.helpers import (
    assert_agrees_with_llama_cpp,
    awkward_texts,
    converted_keys,
    decode,
    framed,
    from_hub,
    from_keys,
)

pytestmark = pytest.mark.usefixtures("either_path")

MAP = "tokenizer.ggml.precompiled_charsmap"
MAPPED = ["ﬁ", "Ａ", "½", "㌔", "ｶﾞ", "\u1112\u1161\u11ab", "A\u030a\u0301", "\ufffd", "▁"]


@pytest.fixture(scope="module", params=["google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def model(request):
    folder = from_hub(request.param)
    return folder, converted_keys(folder)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unigram")
    files.save_sentencepiece(folder, model_type="unigram", normalization_rule_name="nmt_nfkc")
    return converted_keys(folder, files.VOCAB_SIZE)


def test_real_models_agree_with_hugging_face(model):
    import tokenizers

    folder, keys = model
    ours, reference = (
        from_keys(keys),
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    compared = 0
    for text in awkward_texts(1500, extra=["</s>", "<extra_id_0>", *MAPPED[:4]]):
        # Hugging Face maps a short cluster by its first character and drops the rest, takes U+0085
        # for a space, and finds control tokens in mapped text. The tests below cover such text.
        if not any(part in text for part in ("\u200d", "\x85", "<ſ>")):
            assert framed(ours, ours.encode(text, special=True)) == reference.encode(text).ids, text
            compared += 1
    assert compared > 1000


@pytest.mark.parametrize(
    "options",
    [
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
        {"normalization_rule_name": "nfkc_cf", "byte_fallback": False},
        {"add_dummy_prefix": False, "remove_extra_whitespaces": True, "byte_fallback": False},
    ],
)
def test_trained_models_agree_with_sentencepiece(tmp_path, options):
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    files.save_sentencepiece(tmp_path, model_type="unigram", **options)
    path = tmp_path / "tokenizer.model"
    proto = ModelProto.FromString(path.read_bytes())
    # It adds in single precision, so rounding would break its ties. These sums are exact.
    for piece in proto.pieces:
        piece.score = round(piece.score * 64) / 64
    path.write_bytes(proto.SerializeToString())
    reference = SentencePieceProcessor(str(path))
    ours = from_keys(converted_keys(tmp_path, files.VOCAB_SIZE))
    for text in awkward_texts(500, extra=MAPPED[:-1]):
        assert ours.encode(text) == reference.encode(text), text


@pytest.mark.peer
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"remove_extra_whitespaces": False, "normalizer.nfc": True},
        {"remove_extra_whitespaces": False, "add_space_prefix": False},
    ],
)
def test_real_models_agree_with_llama_cpp(model, tmp_path, changes):
    keys = model[1] | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    extra = [*MAPPED, "\udcff", "\udc80"] if not changes else MAPPED
    texts = awkward_texts(1000, extra=extra if changes else [*extra, "</s>", "<unk>"])
    # With extra spaces kept, llama.cpp alone adds no space to a text that has only spaces.
    assert_agrees_with_llama_cpp(keys, tmp_path, [text + "." * bool(changes) for text in texts])


def test_any_bytes_survive_where_there_are_byte_tokens_and_no_map(tmp_path):
    files.save_sentencepiece(tmp_path, model_type="unigram")
    tokenizer, generator = from_keys(converted_keys(tmp_path, files.VOCAB_SIZE)), random.Random(0)
    for _ in range(200):
        data = generator.randbytes(generator.randrange(1, 60))
        tokens = tokenizer.encode(data.decode(errors="surrogateescape"))
        assert decode(tokenizer, tokens) == b" " + data


def units(**values):
    trie = np.zeros(256, "<u4")
    trie[[int(index[1:]) for index in values]] = list(values.values())
    return (1024).to_bytes(4, "little") + trie.tobytes() + b"b\0"


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (b"\1", "is truncated"),
        (units()[:500], "is truncated"),
        (units()[:-1], "is truncated"),
        (units(_97=97 | 4096 << 10), "leads outside"),
        (units(_97=97 | 0x100 | 1 << 10, _96=1 << 31 | 2), "replacement is outside"),
        (units(_97=97 | 97 << 10), "or a loop"),
    ],
    ids=range(6),
)
def test_a_damaged_map_is_refused(small, rules, cause):
    with pytest.raises(ModelFileError, match=rf"test\.gguf.*precompiled_charsmap .*{cause}"):
        from_keys(small | {MAP: rules}).encode("a" * 1000)


def test_a_replacement_may_be_far_longer_than_its_text(small):
    rules = units(_97=97 | 0x100 | 1 << 10, _96=1 << 31)[:-1] + b"b" * 99 + b"\0"
    tokenizer = from_keys(small | {MAP: rules})
    assert decode(tokenizer, tokenizer.encode("cac")) == b" c" + b"b" * 100 + b"c"


def test_random_damage_to_the_map_gives_tokens_or_our_error(small):
    generator, text = np.random.default_rng(0), "".join(awkward_texts(50, extra=MAPPED))
    for count in range(1, 120, 3):
        rules = np.frombuffer(small[MAP], np.uint8).copy()
        rules[generator.integers(len(rules), size=count)] = generator.integers(256, size=count)
        try:
            assert from_keys(small | {MAP: rules}).encode(text)
        except ModelFileError as error:
            assert "precompiled_charsmap" in str(error)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "has the text preparation step .*Lowercase"),
        ({"pre_tokenizer": None}, "has a Unigram model with the steps"),
        ({"model": {"type": "Unigram", "unk_id": None}}, "without an unknown token"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "*"}}, "is malformed"),
    ],
)
def test_what_gguf_cannot_express_is_not_converted(tmp_path, changes, cause):
    definition = {
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["▁", -1]]},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
    }
    edit_json(tmp_path / "tokenizer.json", **definition | changes)
    with pytest.raises(ConversionError, match=rf"tokenizer\.json .*{cause}"):
        converted_keys(tmp_path, 2)
