"""Mistral's tekken.json, beside transformers' reader of it."""

import base64
import json
import shutil

import pytest

from llamaloom import Engine
from llamaloom.convert.tokenizer import tokenizer_metadata
from llamaloom.errors import ConversionError
from tests.architectures.families import CASES
from tests.models import converted

_LETTERS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
PATTERN = (
    _LETTERS % ("*", "+")
    + _LETTERS % ("+", "*")
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
THOUSANDS = PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
WORDS = [" t", "he", " the", "in", "ing", "Th", "The", "é", "12", "123", "34", "xyz", "beyond"]
TEXT = "The thing: theThe café\n\n  xyz 1234 12345/6 beyond 🦊"


def tekken(pattern=PATTERN, **changes):
    """Like the published ones, it lists more tokens than it uses."""
    tokens = [bytes([n]) for n in range(256)] + [word.encode() for word in WORDS]
    sizes = {"default_vocab_size": 20 + len(tokens) - 1, "default_num_special_tokens": 20}
    return {
        "config": {"pattern": pattern, "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(CONTROLS)],
    } | changes


def saved(folder, content):
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("pattern", [PATTERN, THOUSANDS], ids=["digits", "thousands"])
def test_a_checkpoint_with_only_tekken_json_tokenizes_and_chats(pattern, tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    CASES["llama"].save(whole := tmp_path / "whole")
    ignored = shutil.ignore_patterns("tokenizer*", "chat_template*")
    folder = saved(shutil.copytree(whole, tmp_path / "tekken", ignore=ignored), tekken(pattern))
    reference = MistralConverter(str(folder / "tekken.json")).converted()
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    prompt = f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]{TEXT}[/INST]"
    with Engine(converted(folder, tmp_path / "model.gguf")) as engine:
        assert engine.tokenize(TEXT) == [1, *reference.encode(TEXT).ids]
        assert engine.tokenize(messages) == reference.encode(prompt).ids
    assert tokenizer_metadata(saved(whole, tekken()), {}, 320)["tokenizer.ggml.pre"] == "gpt-2"


def test_an_older_file_lists_no_control_tokens(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(own := "{{ messages }}")
    keys = tokenizer_metadata(saved(tmp_path, tekken(special_tokens=None)), {}, 320)
    assert keys["tokenizer.ggml.tokens"][10:14] == ["[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.chat_template"]) == (2, own)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tekken(r"\w+"), "the pattern"),
        (tekken(vocab=[{"rank": 0, "token_bytes": "?"}]), "malformed"),
        (tekken(vocab=[]), "some byte"),
        (tekken(config={}), "'pattern' is missing"),
    ],
    ids=["pattern", "base64", "bytes", "config"],
)
def test_a_file_that_cannot_be_converted_is_refused(content, cause, tmp_path):
    with pytest.raises(ConversionError, match=cause):
        tokenizer_metadata(saved(tmp_path, content), {}, 320)
