"""Converts a checkpoint's tokenizer files to the `tokenizer.*` keys of GGUF."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ConversionError, LlamaloomError
from ..plugins import Plugins, installed_plugins
from .hf.chat_templates import template_keys
from .hf.files import interpreting, read_bytes, read_json


@dataclass
class _Files:
    """The `CheckpointFiles` of a folder. tokenizer.json is large, so each is parsed only once."""

    folder: Path
    config: Mapping[str, Any]
    _parsed: dict[str, dict[str, Any]] = field(default_factory=dict)

    def read_bytes(self, name: str) -> bytes:
        return read_bytes(self.folder / name)

    def read_json(self, name: str) -> dict[str, Any]:
        if name not in self._parsed:
            self._parsed[name] = read_json(self.folder / name)
        return self._parsed[name]

    def interpreting(self, name: str) -> AbstractContextManager[None]:
        return interpreting(self.folder / name)


def tokenizer_metadata(
    folder: Path, hf_config: Mapping[str, Any], vocab_size: int, plugins: Plugins | None = None
) -> dict[str, Any]:
    """The keys from the one converter that takes these files, and the chat templates."""
    plugins, files = plugins or installed_plugins(), _Files(folder, hf_config)
    catalog, results, problems = plugins.tokenizer_converters, {}, list[str]()
    if not catalog.offers:
        raise catalog.absent("a tokenizer's conversion")
    for name, converter in catalog.usable(problems):
        try:
            if (keys := converter().convert(files, vocab_size)) is not None:
                if not isinstance(keys.get("model"), str) or len(keys["tokens"]) != vocab_size:
                    raise ValueError(f"its keys must have a `model` and {vocab_size} `tokens`")
                results[name] = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        except LlamaloomError as error:
            problems.append(str(error))
        except Exception as error:
            problems.append(str(catalog.broken(name, error)))
    if not results:
        absent = (
            f"{folder} has neither {' nor '.join(sorted(plugins.tokenizer_files()))}. "
            "Save the model's tokenizer there with transformers' save_pretrained."
        )
        raise ConversionError((" ".join(dict.fromkeys(problems)) or absent) + catalog.suspects)
    chosen = catalog.choose(list(results), f"The tokenizer's conversion of {folder}")
    keys = results[chosen]
    if usual := keys.pop("tokenizer.ggml.chat_template", None):
        keys["tokenizer.chat_template"] = usual
    return keys | template_keys(folder, files.read_json("tokenizer_config.json"))
