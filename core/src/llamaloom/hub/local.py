"""Models that are on this machine already."""

import os
from pathlib import Path

from ..errors import ModelFileError
from .conversions import converted
from .names import DEFAULT_CONVERSION, gguf_models, has_safetensors, listing, split_quant
from .request import own_cache

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


def local_model(path: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """The GGUF file for a path: itself, or for `folder[:quant]` the converted checkpoint."""
    folder, quant = split_folder(os.fspath(path))
    if folder is None:
        return Path(path)
    files = list_folder(folder)
    if (models := gguf_models(files)) and not has_safetensors(files):
        raise ModelFileError(
            f"{folder} is a folder of GGUF files: {listing(models)}. Pass the path of one of them."
        )
    return convert_folder(folder, files, quant, cache=own_cache(), progress=progress)


def split_folder(name: str) -> tuple[Path | None, str | None]:
    """The folder and quantization in `folder[:quant]`, or no folder if that is not what it is."""
    folder, quant = (name, None) if os.path.lexists(name) else split_quant(name)
    return Path(folder) if os.path.isdir(folder) else None, quant


def list_folder(folder: Path) -> list[str]:
    """Its files and those one level down, which is as deep as a model's files lie."""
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
    *,
    cache: Path,
    local_dir: Path | None = None,
    mmproj: bool = False,
    progress: bool,
) -> Path:
    state = {}
    for file in files:
        # Sub-folders hold other checkpoints and logs, and only these are ours.
        if file.endswith(
            (".jinja", "_Pooling/config.json") if "/" in file else _CHECKPOINT_SUFFIXES
        ):
            status = (folder / file).stat()
            state[file] = [status.st_size, status.st_mtime_ns]
    return converted(
        name=folder.resolve().name,
        origin=str(folder.resolve()),
        state=state,
        quant=quant or DEFAULT_CONVERSION,
        checkpoint=lambda: folder,
        cache=cache,
        local_dir=local_dir,
        mmproj=mmproj,
        progress=progress,
    )
