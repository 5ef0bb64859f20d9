"""Reads tokenizer.json: byte-level BPE, BPE with bytes as the fallback, or WordPiece."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamaloom.hookspecs import TokenKind

from .pretokenizers import recognise
from .table import TokenTable, unsupported

SPACE = "▁"
"""How SentencePiece spells a space."""
BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def steps(stage: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor, with its sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in inner for step in steps(part)]


def is_byte_level(definition: Mapping[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(definition.get("pre_tokenizer")))


def from_byte_level(definition: Mapping[str, Any], table: TokenTable, path: Path) -> dict[str, Any]:
    model = _bpe_model(definition, path)
    for step in (normalizers := steps(definition.get("normalizer"))):
        if step["type"] != "NFC":
            raise unsupported(path, f"the normalizer {show(step)}")
    splitters = steps(definition["pre_tokenizer"])
    ignore_merges = bool(model.get("ignore_merges"))
    pre = recognise(splitters, ignore_merges=ignore_merges)
    if pre is None:
        raise unsupported(
            path, f"the pre-tokenizer {show(splitters)} with ignore_merges {show(ignore_merges)}"
        )
    for text, id in model["vocab"].items():
        table.put(id, text, TokenKind.NORMAL)
    merges = [f"{left} {right}" for left, right in _merges(model)]
    keys = {"model": "gpt2", "pre": pre, "merges": merges, "add_space_prefix": False}
    return keys | {"normalizer.nfc": True} if normalizers else keys


def from_byte_fallback(
    definition: Mapping[str, Any], table: TokenTable, path: Path
) -> dict[str, Any]:
    model = _bpe_model(definition, path)
    if not model.get("byte_fallback"):
        raise unsupported(path, "a BPE model that is not byte-level and has no byte fallback")
    space_prefix = is_gemma = False
    for step in steps(definition.get("normalizer")) + steps(definition.get("pre_tokenizer")):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                space_prefix = True
            case {"type": "Metaspace", "replacement": "▁"}:
                space_prefix |= adds_space(step)
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            # Gemma's step, which finds no space left to split at.
            case {"type": "Split", "pattern": {"String": " "}} if definition.get("normalizer"):
                is_gemma = True
            case _:
                raise unsupported(path, f"the text preparation step {show(step)}")

    # GGUF's llama has no merges: the pair whose result scores highest is merged first.
    merges = _merges(model)
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    if SPACE not in model["vocab"]:
        raise unsupported(path, f"a vocabulary without {SPACE!r} for the space")
    for text, id in model["vocab"].items():
        kind = TokenKind.BYTE if BYTE.fullmatch(text) else TokenKind.NORMAL
        if text == (model.get("unk_token") or "<unk>"):
            kind = TokenKind.UNKNOWN
        table.put(id, text, kind, -float(ranks.get(text, len(merges))))
    if not is_gemma:
        return {"model": "llama", "pre": "default", "add_space_prefix": space_prefix}
    # GGUF's gemma4 keeps the merges, but puts no space first and never merges across a line's end.
    if space_prefix:
        raise unsupported(path, "both Gemma's steps and a space before the text")
    if mixed := [a + b for a, b in merges if "\n" in a + b and (a + b).strip("\n")]:
        raise unsupported(path, f"Gemma's steps and the token {mixed[0]!r}, which spans lines")
    return {
        "model": "gemma4",
        "merges": [f"{left} {right}" for left, right in merges],
        "add_space_prefix": False,
        "add_bos_token": True,
    }


def adds_space(metaspace: Mapping[str, Any]) -> bool:
    never = metaspace.get("prepend_scheme") == "never"
    return not never and bool(metaspace.get("add_prefix_space", True))


def is_wordpiece(definition: Mapping[str, Any]) -> bool:
    return "max_input_chars_per_word" in definition.get("model", {})


def from_wordpiece(definition: Mapping[str, Any], table: TokenTable, path: Path) -> dict[str, Any]:
    model = definition["model"]
    match steps(definition.get("normalizer")) + steps(definition.get("pre_tokenizer")):
        case [
            {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
            } as settings,
            {"type": "BertPreTokenizer"},
        ] if model["continuing_subword_prefix"] == "##":
            lowercase, strip = bool(settings["lowercase"]), settings.get("strip_accents")
        case others:
            raise unsupported(path, f"a WordPiece model with the steps {show(others)}")
    for text, id in model["vocab"].items():
        table.put(id, text[2:] if text.startswith("##") else SPACE + text, TokenKind.NORMAL)
    return {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }


def _bpe_model(definition: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    model: Mapping[str, Any] = definition["model"]
    kind = model.get("type", "BPE" if "merges" in model else "non-BPE")
    if kind != "BPE":
        raise unsupported(path, f"a {kind} model")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise unsupported(path, "a BPE model that marks where words continue or end")
    if not model["merges"]:
        raise unsupported(path, "a BPE model without merges")
    return model


def _merges(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return [(left, right) for left, right in pairs]


def show(value: object) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.600}"
