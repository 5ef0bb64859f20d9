"""Converts a checkpoint once, and again when it changes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ..errors import ConversionError
from .records import Record, cache_name


def converted(
    *,
    name: str,
    origin: object,
    state: object,
    quant: str,
    checkpoint: Callable[[], Path],
    cache: Path,
    local_dir: Path | None,
    mmproj: bool = False,
    progress: bool,
) -> Path:
    """The GGUF file of the checkpoint at `origin` as of `state`, both of which are plain JSON.

    `checkpoint` gives its folder, and is called only if there is converting to do. A new state
    replaces the old one's file, so the cache does not grow with each change.
    """
    label = f"{'mmproj-' * mmproj}{name}-{quant}"
    if local_dir is None:
        output = cache / "models" / f"{cache_name(label, [origin, quant])}.gguf"
    else:
        output = local_dir / f"{label}.gguf"
    record = Record(cache, label, {"output": str(output)}, dated=local_dir is not None)
    source = {"origin": origin, "state": state}
    if record.load(source):
        return output

    from ..convert.checkpoint import convert_checkpoint
    from ..convert.quants import find_quant

    find_quant(quant)
    _check_writable(output.parent)
    with record.locked():
        if not record.load(source):
            convert_checkpoint(
                checkpoint(), output, quant=quant, name=name, mmproj=mmproj, progress=progress
            )
            record.save([output], source)
    return output


def _check_writable(folder: Path) -> None:
    """Find this out before the weights are downloaded."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConversionError(
            f"The converted model cannot be saved in {folder}: {error.strerror}. "
            "Check its permissions, or choose another folder (LLAMALOOM_CACHE, cache_dir or "
            "local_dir)."
        ) from error
