"""Reads a tokenizer.json whose model is Unigram."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamaloom.hookspecs import TokenKind

from .definition import BYTE, adds_space, show, steps
from .table import TokenTable, unsupported


def is_unigram(definition: Mapping[str, Any]) -> bool:
    model = definition.get("model", {})
    return bool(model.get("type", "Unigram" if "unk_id" in model else "") == "Unigram")


def from_unigram(definition: Mapping[str, Any], table: TokenTable, path: Path) -> dict[str, Any]:
    model = definition["model"]
    if model.get("unk_id") is None:
        raise unsupported(path, "a Unigram model without an unknown token")
    for id, (text, score) in enumerate(model["vocab"]):
        is_byte = model.get("byte_fallback") and BYTE.fullmatch(text)
        kind = TokenKind.BYTE if is_byte else TokenKind.NORMAL
        table.put(id, text, TokenKind.UNKNOWN if id == model["unk_id"] else kind, float(score))
    keys = {"model": "t5", "pre": "default", "unknown_token_id": int(model["unk_id"])}
    return keys | _preparation(definition, path)


def _preparation(definition: Mapping[str, Any], path: Path) -> dict[str, Any]:
    keys: dict[str, Any] = {"remove_extra_whitespaces": False}
    all_steps = steps(definition.get("normalizer")) + steps(definition.get("pre_tokenizer"))
    for step in all_steps:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": rules}:
                if rules:
                    keys["precompiled_charsmap"] = base64.b64decode(rules, validate=True)
            case {"type": "NFC"}:
                keys["normalizer.nfc"] = True
            # Each is how some version of transformers spells SentencePiece's one setting.
            case (
                {"type": "WhitespaceSplit"}
                | {"type": "Strip"}
                | {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}
            ):
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "▁"}:
                keys["add_space_prefix"] = adds_space(step)
            case _:
                raise unsupported(path, f"the text preparation step {show(step)}")
    if "add_space_prefix" not in keys:
        raise unsupported(path, f"a Unigram model with the steps {show(all_steps)}")
    return keys
