"""A small vocabulary for each algorithm."""

import struct
from typing import Any

from llamaloom.modelfile import TokenKind

PREFIX = "tokenizer.ggml."
TEXT = "ab abc  a<s>b\n\n<x> Éß 12 \0中🦙 <mask> \udc80"

# The root, a node for "a" whose base is 2, and its value: "a" becomes "bc".
_UNITS = [0x60 << 10, 0x61 | 0x100 | 3 << 10, 1 << 31, *[0] * 94]
_MAP = struct.pack(f"<I{len(_UNITS)}I", 4 * len(_UNITS), *_UNITS) + b"bc\0"
_OWN: dict[str, dict[str, Any]] = {
    "llama": {"add_space_prefix": True, "add_bos_token": True},
    "gpt2": {"pre": "llama-bpe", "merges": ["a b", "ab c"]},
    "gemma4": {"merges": ["a b", "▁ a"], "metaspace.prepend_scheme": "first"},
    "t5": {"precompiled_charsmap": _MAP, "remove_extra_whitespaces": True},
    "bert": {"cls_token_id": 1, "seperator_token_id": 2},
    "rwkv": {},
}
ALGORITHMS = list(_OWN)


def vocabulary(algorithm: str, size: int = 0) -> dict[str, Any]:
    kinds = {"<unk>": TokenKind.UNKNOWN, "<s>": TokenKind.CONTROL, "</s>": TokenKind.CONTROL}
    kinds |= {"<x>": TokenKind.USER_DEFINED, "<0x0A>": TokenKind.BYTE}
    kinds |= dict.fromkeys(["a", "b", "c", "ab", "abc", "▁", "▁a", "Ġ", "\\x80"], TokenKind.NORMAL)
    kinds |= {f"w{number}": TokenKind.NORMAL for number in range(len(kinds), size)}
    keys = {"model": algorithm, "tokens": list(kinds), "token_type": list(map(int, kinds.values()))}
    keys |= {"scores": [-1.0 * number for number in range(len(kinds))]}
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {PREFIX + key: value for key, value in {**keys, **ids, **_OWN[algorithm]}.items()}
