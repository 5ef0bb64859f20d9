"""Selects a checkpoint's relevant files, and reads the small ones."""

import codecs
import contextlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...errors import ConversionError, LlamaloomError, ModelNotFoundError
from ...plugins import Plugins
from ...system.text import unicode_encoding
from .model_card import CARD

DOWNLOAD_AGAIN = "Download or copy it again."
TEMPLATE_FOLDER = "additional_chat_templates"

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")
_SETTINGS_PATTERN = re.compile(
    rf"{TEMPLATE_FOLDER}/[^/]+\.jinja|sentence_[\w-]+_config\.json"
    r"|\d+_(Pooling|Dense|LogitScore)/config\.json|\d+_Dense/model\.safetensors"
)
ROTATION_MANIFEST = "hadamard_packing.json"
"""A checkpoint that has this file stores its matrices after a Hadamard transform."""
_SETTINGS = {
    _INDEX,
    CARD,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    ROTATION_MANIFEST,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}


def settings_files(available: Collection[str], plugins: Plugins) -> list[str]:
    """Those of a checkpoint's files that conversion reads, the weights aside."""
    known = _SETTINGS | plugins.tokenizer_files()
    return [name for name in available if name in known or _SETTINGS_PATTERN.fullmatch(name)]


def weight_files(folder: Path, available: Collection[str], *, source: str) -> list[str]:
    """Those of the `available` files that hold the weights. Only the index is read in `folder`."""
    if "model.safetensors" in available:
        return ["model.safetensors"]
    if _INDEX in available:
        with interpreting(folder / _INDEX):
            names = sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
            if not names or not all(name.endswith(".safetensors") for name in names):
                raise ValueError("its weight_map does not name safetensors files")
    elif counts := [match[1] for match in map(_SHARD.fullmatch, available) if match]:
        count = max(counts)
        names = [f"model-{n:05}-of-{count}.safetensors" for n in range(1, int(count) + 1)]
    elif any(re.fullmatch(r"pytorch_model.*\.bin|.*\.(pt|pth|ckpt)", name) for name in available):
        raise ConversionError(
            f"{source} has its weights only as PyTorch pickles, which are not read because they "
            "can run code. Use a safetensors or GGUF copy of the model, or save it again with "
            "transformers' save_pretrained."
        )
    else:
        raise ModelNotFoundError(
            f"{source} holds no model.safetensors and no shards of it. "
            "Name a GGUF model, or a checkpoint as transformers saves it."
        )
    if missing := [name for name in names if name not in available]:
        raise ModelNotFoundError(
            f"{source} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing[:8])}. "
            "Use a complete copy of the checkpoint."
        )
    return names


def read_bytes(path: Path) -> bytes:
    with interpreting(path):
        data = path.read_bytes()
    refuse_placeholder(path, data[:256])
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    with interpreting(path):
        return data.decode(unicode_encoding(data)).removeprefix("\ufeff").replace("\r\n", "\n")


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConversionError(f"{path} is not valid JSON: {error}. {DOWNLOAD_AGAIN}") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    if not path.exists():
        return {}
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise ConversionError(f"{path} does not hold a JSON object. {DOWNLOAD_AGAIN}")
    return content


def refuse_placeholder(path: Path, start: bytes) -> None:
    opening = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if opening.startswith(b"version https://git-lfs"):
        raise ConversionError(
            f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository to fetch the file."
        )
    if opening.startswith((b"<!doctype html", b"<html")):
        raise ConversionError(f"{path} is a web page, not the file itself. {DOWNLOAD_AGAIN}")


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Blame `path` when its content does not have the structure that the code inside expects."""
    try:
        yield
    except LlamaloomError:
        raise
    except OSError as error:
        raise ConversionError(
            f"{path} cannot be read: {error.strerror or error}. Check its path and permissions."
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ConversionError(f"{path} is malformed: {cause}. {DOWNLOAD_AGAIN}") from error
