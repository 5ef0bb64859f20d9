"""Reads tiktoken.model, which has a line for each token: its bytes in Base64, and its rank."""

import base64
from collections.abc import Mapping
from typing import Any

from llamaloom.hookspecs import CheckpointFiles, TokenKind

from ..bpe import spell
from . import VocabularyConverter
from .table import TokenTable, unsupported

_MODEL = "tiktoken.model"
# The pattern that splits text is only in a checkpoint's Python code, so its class stands for it.
_KIMI_CLASSES = "tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer"


class TiktokenConverter(VocabularyConverter):
    """The converter of Kimi's and Moonlight's tokenizer."""

    files = (_MODEL,)

    def read_vocabulary(
        self, checkpoint: CheckpointFiles, tokens: TokenTable
    ) -> dict[str, Any] | None:
        path = checkpoint.folder / _MODEL
        if not path.exists() or checkpoint.read_json("tokenizer.json"):
            return None
        with checkpoint.interpreting("tokenizer_config.json"):
            classes = checkpoint.read_json("tokenizer_config.json").get("auto_map") or {}
            code = (classes.get("AutoTokenizer") or ["none"])[0].rpartition("--")[2]
        if code not in _KIMI_CLASSES:
            raise unsupported(path, f"a pre-tokenizer in its own code ({code:.80})")
        with checkpoint.interpreting(_MODEL):
            lines = map(bytes.split, filter(None, checkpoint.read_bytes(_MODEL).splitlines()))
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
            merges = from_ranks(ranks, tokens)
        keys = {"model": "gpt2", "pre": "kimi-k2", "merges": merges}
        return keys | {"add_space_prefix": False, "add_bos_token": False}


def from_ranks(ranks: Mapping[bytes, int], tokens: TokenTable, first: int = 0) -> list[str]:
    """Enter tiktoken's tokens, with ids from `first` on, and return the merges that make them."""
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("it lacks a token for some byte")
    merges = []
    for token, rank in sorted(ranks.items(), key=lambda item: item[1]):
        tokens.put(first + rank, spell(token), TokenKind.NORMAL)
        if len(parts := _merged_before(rank, token, ranks)) == 2:
            merges.append(" ".join(map(spell, parts)))
    return merges


def _merged_before(rank: int, token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """What the merges of lower ranks make of a token's bytes."""
    parts = [token[n : n + 1] for n in range(len(token))]
    while len(parts) > 2:
        best, at = min((ranks.get(parts[n] + parts[n + 1], rank), n) for n in range(len(parts) - 1))
        if best >= rank:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
