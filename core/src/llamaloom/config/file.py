"""Reads the TOML file that describes models, and a server for them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from ..errors import InputError, did_you_mean
from .adapters import scaled_files
from .chat import TemplateOptions
from .engine import EngineOptions
from .server import ServerOptions, ServingOptions
from .text import read_text

VERSION = 1
_MODEL_KEYS = [
    *("source", "sampling"),
    *EngineOptions.model_fields,
    *TemplateOptions.model_fields,
    *ServingOptions.model_fields,
]
_PATHS = {
    *("chat_template_file", "api_key_file", "ssl_cert_file", "ssl_key_file"),
    *("slot_save_path", "mcp_config", "media_path", "mmproj", "lookup_cache_static"),
}


@dataclass(frozen=True)
class ConfigFile:
    """Its keys are known ones, and its paths absolute. The values are still to be checked."""

    path: Path
    server: dict[str, Any]
    models: dict[str, dict[str, Any]]
    """A `source` is as it was written, because it may be a path or a repository."""


def read_config(name: str | os.PathLike[str]) -> ConfigFile:
    path = Path(name).absolute()
    try:
        document = tomli.loads(read_text(name))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}.") from None

    def table(value: Any, where: str, known: Collection[str] | None) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"{name}: {where} should be a table, as in [{where}].")
        for key in value:
            if known is not None and key not in known:
                dotted = f"{where}.{key}".lstrip(".")
                raise InputError(f"{name}: {dotted} is not a key.{did_you_mean(key, known)}")
        return {
            key: _anchored(key, item, path.parent) if known else item for key, item in value.items()
        }

    if (version := document.get("version", VERSION)) != VERSION:
        raise InputError(
            f"{name} has the format version {version!r}, and this release reads {VERSION}. "
            "Upgrade llamaloom."
        )
    table(document, "", ("version", "server", "models"))
    models = {
        key: table(value, f"models.{key}", _MODEL_KEYS)
        for key, value in table(document.get("models", {}), "models", None).items()
    }
    if not models:
        raise InputError(f"{name} has no model. Add a table like [models.chat] with a source.")
    for key, model in models.items():
        if not (isinstance(model.get("source"), str) and model["source"]):
            raise InputError(f"{name}: models.{key} needs a source: a path or a repository's name.")
        model["sampling"] = table(model.get("sampling", {}), f"models.{key}.sampling", None)
    server = table(document.get("server", {}), "server", ServerOptions.model_fields)
    return ConfigFile(path, server, models)


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """With its paths within the folder. A draft model that is not there may be a repository."""
    if key in ("lora", "control_vector") and isinstance(files := scaled_files(value), list):
        return [
            one | {"path": _anchored("path", one.get("path"), folder)} if type(one) is dict else one
            for one in files
        ]
    if not isinstance(value, str) or key not in (*_PATHS, "path", "draft_model"):
        return value
    path = str(folder / os.path.expanduser(value))
    local = (
        key != "draft_model" or value.endswith(".gguf") or os.path.exists(path.rsplit(":", 1)[0])
    )
    return path if local else value
