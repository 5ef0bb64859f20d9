"""Models that are on this machine already."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ..errors import ModelFileError
from .conversions import Conversion, conversion_pins, pinned_plugins
from .names import DEFAULT_CONVERSION, gguf_models, has_safetensors, listing, split_quant
from .request import HubAccess, own_cache

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


def local_model(path: str | os.PathLike[str], **access: Unpack[HubAccess]) -> Path:
    """The GGUF file for a path: itself, or for `folder[:quant]` the converted checkpoint."""
    folder, quant = split_folder(os.fspath(path))
    if folder is None:
        return Path(path)
    files = list_folder(folder)
    if (models := gguf_models(files)) and not has_safetensors(files):
        raise ModelFileError(
            f"{folder} is a folder of GGUF files: {listing(models)}. Pass the path of one of them."
        )
    return convert_folder(folder, files, quant, access)


def split_folder(name: str) -> tuple[Path | None, str | None]:
    """The folder and quantization in `folder[:quant]`, or no folder if that is not what it is."""
    folder, quant = (name, None) if os.path.lexists(name) else split_quant(name)
    return Path(folder) if os.path.isdir(folder) else None, quant


def list_folder(folder: Path) -> list[str]:
    """A folder's files and those one level down, which is as deep as a model's files lie."""
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise ModelFileError(
            f"{folder} cannot be read: {error.strerror}. Check its permissions."
        ) from error
    entries += [path for entry in entries if os.path.isdir(entry) for path in entry.glob("*")]
    return sorted(path.relative_to(folder).as_posix() for path in entries if os.path.isfile(path))


def convert_folder(
    folder: Path,
    files: list[str],
    quant: str | None,
    access: HubAccess,
    *,
    cache_dir: Path | None = None,
    local_dir: Path | None = None,
    mmproj: bool = False,
) -> Path:
    conversion = Conversion(
        name=folder.resolve().name,
        origin=str(folder.resolve()),
        quant=quant or DEFAULT_CONVERSION,
        cache=own_cache(cache_dir),
        local_dir=local_dir,
        mmproj=mmproj,
        pins=conversion_pins(access.get("plugins", ())),
    )
    state = _folder_state(folder, files, pinned_plugins(conversion.pins).tokenizer_files())

    def unchanged(old: Any) -> bool:
        """Version 1 noted fewer files. The others must be older than the conversion."""
        made = conversion.output.stat().st_mtime_ns
        noted = isinstance(old, dict) and all(state.get(file) == old[file] for file in old)
        return noted and all(file in old or time <= made for file, (_, time) in state.items())

    progress = access.get("progress", False)
    return conversion.make(state, lambda: folder, progress=progress, unchanged=unchanged)


def _folder_state(
    folder: Path, files: list[str], tokenizer_files: Collection[str]
) -> dict[str, list[int]]:
    """The size and the time of each file that conversion may read."""
    state, read = {}, {"", *_module_folders(folder)}
    for file in files:
        # Other sub-folders hold other checkpoints and logs.
        ours = file.rpartition("/")[0] in read and file.endswith(_CHECKPOINT_SUFFIXES)
        named = file == "README.md" or file in tokenizer_files
        if ours or named or file.endswith((".jinja", "_Pooling/config.json")):
            status = (folder / file).stat()
            state[file] = [status.st_size, status.st_mtime_ns]
    return state


def _module_folders(folder: Path) -> list[str]:
    """The folders of sentence-transformers' modules. Converting reports a damaged list."""
    try:
        text = (folder / "modules.json").read_bytes()
        return [Path(module["path"]).name for module in json.loads(text)]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []
