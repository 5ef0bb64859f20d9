"""Converts a checkpoint's tokenizer files to the `tokenizer.*` keys of GGUF."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import ConversionError, LlamaloomError
from ...plugins import Plugins, installed_plugins
from ..hf.files import interpreting, read_bytes, read_json
from .special import special_keys, stripping_keys
from .table import TokenTable
from .templates import template_keys

__all__ = ["tokenizer_metadata"]


@dataclass
class _Files:
    """The `CheckpointFiles` of a folder. tokenizer.json is large, so it is parsed only once."""

    folder: Path
    definition: dict[str, Any]

    def read_bytes(self, name: str) -> bytes:
        return read_bytes(self.folder / name)

    def read_json(self, name: str) -> dict[str, Any]:
        return self.definition if name == "tokenizer.json" else read_json(self.folder / name)

    def interpreting(self, name: str) -> AbstractContextManager[None]:
        return interpreting(self.folder / name)


def tokenizer_metadata(
    folder: Path, hf_config: Mapping[str, Any], vocab_size: int, plugins: Plugins | None = None
) -> dict[str, Any]:
    """A plugin converts the tokenizer's own model. What all tokenizers share is added here."""
    definition = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    keys, table = _convert(_Files(folder, definition), vocab_size, plugins or installed_plugins())

    # Each of these files says more about a token than the one before it.
    with interpreting(folder / "added_tokens.json"):
        for text, id in read_json(folder / "added_tokens.json").items():
            table.add(id, text, special=False)
    with interpreting(folder / "tokenizer.json"):
        for token in definition.get("added_tokens") or []:
            table.add(token["id"], token["content"], special=token.get("special", False))
        keys |= stripping_keys(definition, vocab_size)
    with interpreting(folder / "tokenizer_config.json"):
        for id, token in (settings.get("added_tokens_decoder") or {}).items():
            table.add(int(id), token["content"], special=token.get("special", False))

    keys = special_keys(folder, table, hf_config, definition, settings) | keys
    keys |= table.to_gguf()
    ggml_keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return ggml_keys | template_keys(folder, settings)


def _convert(files: _Files, vocab_size: int, plugins: Plugins) -> tuple[dict[str, Any], TokenTable]:
    """The keys and the tokens from the one converter that takes these files."""
    catalog, results = plugins.tokenizer_converters, {}
    if not catalog.offers:
        raise catalog.absent("a tokenizer's conversion")
    problems: list[str] = []
    for name, converter in catalog.usable(problems):
        table = TokenTable(vocab_size, files.folder)
        try:
            if (keys := converter().convert(files, table)) is not None:
                if not isinstance(keys.get("model"), str):
                    raise TypeError("its keys lack `model`, the name of a tokenizer")
                results[name] = keys, table
        except LlamaloomError as error:
            problems.append(str(error))
        except Exception as error:
            problems.append(str(catalog.broken(name, error)))
    if results:
        return results[
            catalog.choose(list(results), f"The tokenizer's conversion of {files.folder}")
        ]
    absent = (
        f"{files.folder} has neither {' nor '.join(sorted(plugins.tokenizer_files()))}. "
        "Save the model's tokenizer there with transformers' save_pretrained."
    )
    raise ConversionError((" ".join(problems) or absent) + catalog.suspects)
