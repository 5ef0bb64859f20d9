"""A grammar can be made. Generating with one is not supported yet, and says so."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

__all__ = ["LlamaGrammar"]


@dataclass(frozen=True)
class LlamaGrammar:
    _grammar: str | None = None
    _json_schema: str | None = None

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> "LlamaGrammar":
        return cls(_grammar=grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> "LlamaGrammar":
        try:
            return cls(_grammar=Path(file).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"The grammar {file} cannot be read: {error}.") from error

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> "LlamaGrammar":
        return cls(_json_schema=json_schema)
