"""Reads the TOML file that describes models, and a server or a pipeline for them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel

from ..errors import InputError
from ..system.text import read_text
from .adapters import scaled_files
from .chat import TemplateOptions
from .engine import EngineOptions
from .options import split_paths
from .records import InputOptions, OutputOptions
from .server import ServerOptions, ServingOptions
from .validation import check_keys

VERSION = 1
MODEL_OPTIONS: list[type[BaseModel]] = [EngineOptions, TemplateOptions, ServingOptions]
_KEYS = ("version", "plugins", "models", "server", "steps", "input", "output")
_MODEL_KEYS = ["source", "sampling", *(name for one in MODEL_OPTIONS for name in one.model_fields)]
_PATHS = {
    *("chat_template_file", "api_key_file", "ssl_cert_file", "ssl_key_file"),
    *("slot_save_path", "mcp_config", "media_path", "mmproj", "lookup_cache_static", "path"),
    *("optional_mmproj", "cache_dir", "image_folder"),
}


@dataclass(frozen=True)
class ConfigFile:
    """A parsed TOML file, with known keys and absolute paths. Its values are not yet validated."""

    name: str
    """As the user wrote it."""
    folder: Path
    plugins: list[str]
    models: dict[str, dict[str, Any]]
    """A `source` is as it was written, because it may be a path or a repository."""
    server: dict[str, Any]
    steps: list[dict[str, Any]]
    """Their plugins know their keys."""
    input: dict[str, Any]
    output: dict[str, Any]


def read_config(name: str | os.PathLike[str]) -> ConfigFile:
    try:
        document = tomli.loads(read_text(name))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}.") from None
    if (version := document.get("version", VERSION)) != VERSION:
        raise InputError(
            f"{name} has the format version {version!r}, and this release reads {VERSION}. "
            "Upgrade llamaloom."
        )
    try:
        return _read(document, os.fspath(name), Path(name).absolute().parent)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _read(document: dict[str, Any], name: str, folder: Path) -> ConfigFile:
    def table(value: Any, where: str, known: Collection[str] | None = None) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"{where} should be a table, as in [{where}].")
        if known is None:
            return dict(value)
        check_keys(value, known, prefix=f"{where}.")
        return {key: _anchored(key, item, folder) for key, item in value.items()}

    def records(key: str, known: Collection[str]) -> dict[str, Any]:
        value = document.get(key, {})
        return table({"path": value} if isinstance(value, str | list) else value, key, known)

    check_keys(document, _KEYS)
    pins, models = _pins(document, ""), table(document.get("models", {}), "models")
    if isinstance(models.get("source"), str):
        raise InputError("A model's table needs a name, as in [models.chat].")
    for key, given in models.items():
        model = models[key] = table(given, f"models.{key}", _MODEL_KEYS)
        if not (isinstance(model.get("source"), str) and model["source"]):
            raise InputError(f"models.{key} needs a source: a path or a repository's name.")
        model["sampling"] = table(model.get("sampling", {}), f"models.{key}.sampling")
        model["plugins"] = pins + _pins(model, f"models.{key}.")
    steps = document.get("steps", [])
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        raise InputError("steps should be a list of tables. Start each with [[steps]].")
    return ConfigFile(
        name=name,
        folder=folder,
        plugins=pins,
        models=models,
        server=table(document.get("server", {}), "server", ServerOptions.model_fields),
        steps=steps,
        input=records("input", InputOptions.model_fields),
        output=records("output", OutputOptions.model_fields),
    )


def _pins(table: Mapping[str, Any], prefix: str) -> list[str]:
    pins = table.get("plugins", [])
    if not (isinstance(pins, list) and all(isinstance(pin, str) for pin in pins)):
        raise InputError(f'{prefix}plugins should be a list, as in plugins = ["acme-steps>=1.2"].')
    return pins


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """With its paths within the folder. A draft model that is not there may be a repository."""
    if key in ("lora", "control_vector") and isinstance(files := scaled_files(value), list):
        return [
            one | {"path": _anchored("path", one.get("path"), folder)} if type(one) is dict else one
            for one in files
        ]
    if key == "path" and isinstance(value, list):
        return [_anchored(key, path, folder) for path in value]
    if key == "shards" and isinstance(paths := split_paths(value), list):
        return [_anchored("path", path, folder) for path in paths]
    if not isinstance(value, str) or key not in (*_PATHS, "draft_model") or value == "-":
        return value
    path = str(folder / os.path.expanduser(value))
    local = (
        key != "draft_model" or value.endswith(".gguf") or os.path.exists(path.rsplit(":", 1)[0])
    )
    return path if local else value
