import json

import pytest
from gguf import TokenType

from llamaloom.convert.tokenizer import tokenizer_metadata
from llamaloom.errors import ConversionError
from tests.checkpoints import CHATML
from tests.convert import tokenizer_files as files
from tests.convert.helpers import edit_json

SIZE = files.VOCAB_SIZE


def keys_of(folder, size=SIZE, **hf_config):
    metadata = tokenizer_metadata(folder, hf_config, size)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): v for key, v in metadata.items()}


def kinds_of(keys):
    return dict(zip(keys["tokens"], keys["token_type"], strict=True))


@pytest.mark.parametrize("kind", [*files.BYTE_LEVEL_KINDS, "cohere2moe"])
def test_byte_level_tokenizers_are_recognised_by_their_definition(tmp_path, kind):
    reference = files.save_byte_level(tmp_path, kind)
    keys = keys_of(tmp_path)
    assert (keys["model"], keys["pre"]) == ("gpt2", kind)
    count = len(reference)
    assert keys["tokens"][:count] == reference.convert_ids_to_tokens(range(count))
    assert keys["token_type"][count:] == [TokenType.UNUSED] * (SIZE - count)
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (0, 1)
    assert keys["add_bos_token"] == (reference.encode("a")[0] == 0)
    assert not keys["add_eos_token"]


def test_tokens_and_merges_reach_the_file(folder, convert):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    keys = convert(folder).keys
    assert keys["tokenizer.ggml.merges"] == [" ".join(pair) for pair in model["merges"]]
    assert all(keys["tokenizer.ggml.tokens"][id] == text for text, id in model["vocab"].items())
    assert keys["tokenizer.chat_template"] == CHATML
    edit_json(folder / "tokenizer.json", model=model | {"merges": keys["tokenizer.ggml.merges"]})
    assert convert(folder).keys == keys


def test_added_tokens_get_their_kinds(tmp_path):
    files.save_byte_level(tmp_path, "gpt-2")
    added = {
        SIZE - 3: {"content": "<|tool|>", "special": False},
        SIZE - 2: {"content": "[INST]", "special": True},
        SIZE: {"content": "<no row>", "special": True},
    }
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, pad_token="<no row>")
    keys = keys_of(tmp_path)
    kinds = kinds_of(keys)
    assert kinds["<s>"] == kinds["<|tool|>"] == kinds["[INST]"] == TokenType.CONTROL
    assert (kinds["<think>"], kinds["a"]) == (TokenType.USER_DEFINED, TokenType.NORMAL)
    assert len(kinds) == SIZE
    assert "padding_token_id" not in keys


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "pre-tokenizer"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "WordPiece"}}, "WordPiece"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "no byte fallback"),
    ],
)
def test_an_unknown_tokenizer_is_not_guessed(folder, changes, cause):
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(ConversionError, match=rf"tokenizer\.json has .*{cause}"):
        keys_of(folder)


def test_a_slightly_different_pattern_is_not_guessed(tmp_path):
    files.save_byte_level(tmp_path, "llama-bpe")
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("{1,3}", "{1,4}"))
    with pytest.raises(ConversionError, match=r"pre-tokenizer .*\{1,4\}"):
        keys_of(tmp_path)


def test_files_of_different_models_are_refused(folder):
    with pytest.raises(ConversionError, match=r"vocab_size in config\.json is 100"):
        keys_of(folder, 100)
    edit_json(folder / "added_tokens.json", **{"<|im_end|>": SIZE - 1})
    with pytest.raises(ConversionError, match="2 different ids"):
        keys_of(folder)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model_is_read_as_its_library_reads_it(tmp_path, prefix):
    reference = files.save_sentencepiece(tmp_path, add_dummy_prefix=prefix)
    edit_json(tmp_path / "added_tokens.json", **{"▁two▁words": SIZE - 1})
    keys = keys_of(tmp_path)
    ids = range(len(reference))
    assert keys["model"] == "llama"
    assert keys["tokens"][: len(ids)] == [reference.id_to_piece(id) for id in ids]
    assert keys["scores"][: len(ids)] == [reference.get_score(id) for id in ids]
    for kind in ("unknown", "control", "byte"):
        ours = [keys["token_type"][id] == TokenType[kind.upper()] for id in ids]
        assert ours == [getattr(reference, f"is_{kind}")(id) for id in ids]
    assert kinds_of(keys)[" two words"] == TokenType.USER_DEFINED
    assert (keys["unknown_token_id"], keys["bos_token_id"], keys["eos_token_id"]) == (0, 1, 2)
    assert (keys["add_space_prefix"], keys["add_bos_token"]) == (prefix, True)


def test_the_tokenizers_settings_say_what_is_added(tmp_path):
    files.save_sentencepiece(tmp_path)
    settings = {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": False}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    keys = keys_of(tmp_path)
    assert [keys[f"add_{what}"] for what in ("bos_token", "eos_token", "space_prefix")] == [0, 1, 0]


def test_byte_fallback_merges_become_scores_in_sentencepieces_order(tmp_path):
    files.save_sentencepiece(tmp_path)
    expected = keys_of(tmp_path)
    files.save_byte_fallback(tmp_path)
    keys = keys_of(tmp_path)

    def merge_order(keys):
        tokens = zip(keys["scores"], keys["tokens"], keys["token_type"], strict=True)
        ranked = sorted(tokens, reverse=True)
        return [text for _, text, kind in ranked if kind == TokenType.NORMAL and len(text) > 1]

    assert merge_order(keys) == merge_order(expected)
    assert keys | {"scores": None} == expected | {"scores": None}


def test_unusable_sentencepiece_models_are_explained(tmp_path):
    for options, cause in [
        ({"model_type": "word"}, "word kind"),
        ({"treat_whitespace_as_suffix": True}, "ends of words"),
        ({"normalization_rule_name": "nfkc"}, "nfkc"),
        ({"byte_fallback": False}, "byte fallback"),
    ]:
        files.save_sentencepiece(tmp_path, **options)
        with pytest.raises(ConversionError, match=rf"tokenizer\.model has .*{cause}"):
            keys_of(tmp_path)
    whole = (tmp_path / "tokenizer.model").read_bytes()
    for data in (b"", b"IQ== 0\nIg== 1\n", whole[:101], whole[:-1]):
        (tmp_path / "tokenizer.model").write_bytes(data)
        with pytest.raises(ConversionError, match=r"tokenizer\.model is malformed"):
            keys_of(tmp_path)


def test_further_end_tokens_use_the_keys_that_gguf_has(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[0, 2, 1, 7, SIZE])
    keys = keys_of(folder)
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 0, 1]


def test_special_tokens_are_found_in_older_places(folder):
    edit_json(folder / "tokenizer_config.json", without=("bos_token", "eos_token"))
    (folder / "generation_config.json").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_start|>"}}')
    keys = keys_of(folder, bos_token_id=2, pad_token_id=-1)
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (2, 1)
    assert "padding_token_id" not in keys


def test_chat_templates_are_found_in_every_place(folder):
    def templates():
        return {key: text for key, text in keys_of(folder).items() if key.startswith("chat")}

    (folder / "chat_template.jinja").unlink()
    assert templates() == {}
    edit_json(folder / "chat_template.json", chat_template="a")
    assert templates() == {"chat_template": "a"}
    edit_json(folder / "tokenizer_config.json", chat_template="b")
    assert templates() == {"chat_template": "b"}
    listed = [{"name": "default", "template": "c"}, {"name": "tool-use", "template": "d"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    named = {"chat_template.tool_use": "d", "chat_templates": ["tool_use"]}
    assert templates() == {"chat_template": "c", **named}
    (folder / "chat_template.jinja").write_text("e")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("f")
    assert templates() == named | {"chat_template": "e", "chat_template.tool_use": "f"}
