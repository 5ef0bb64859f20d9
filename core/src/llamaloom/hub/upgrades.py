"""Remakes a repository's conversion that an older converter made, from the cached checkpoint."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Collection
from pathlib import Path

from ..errors import LlamaloomError
from .conversions import Conversion, pinned_plugins
from .local import list_folder
from .names import DEFAULT_CONVERSION
from .records import Record
from .request import HubRequest

_RETRY_SECONDS = 24 * 60 * 60


def conversion_for(request: HubRequest, quant: str) -> Conversion:
    return Conversion(
        name=request.repo.rpartition("/")[2],
        origin=[request.host, request.repo, request.revision],
        quant=quant,
        cache=request.cache,
        local_dir=request.local_dir,
        mmproj=request.mmproj,
        pins=request.pins,
    )


def lacks_settings(files: Collection[str]) -> bool:
    """Whether these are the files of a sentence-transformers model without its own settings.

    The first version of the converter did not download those.
    """
    return "modules.json" in files and not any("sentence_" in file for file in files)


def upgrade_conversion(request: HubRequest, path: Path) -> None:
    """Convert the model at `path` again if it is outdated and its checkpoint is still cached."""
    conversion = conversion_for(request, request.quant or DEFAULT_CONVERSION)
    if conversion.output != path or not isinstance(commit := conversion.outdated_state(), str):
        return
    folder = request.storage / "snapshots" / commit
    if not (folder / "config.json").is_file():
        return

    from ..convert.hf.files import weight_files

    try:
        weight_files(folder, files := list_folder(folder), source=request.source)
    except LlamaloomError:
        return
    failure = Record(request.cache / "unreachable", request.repo, {"settings": commit})
    # A failed download may have brought only some of the settings.
    if (lacks_settings(files) or failure.exists()) and (
        cause := _download_settings(request, commit, failure)
    ):
        conversion.warn_outdated(
            f"{cause} To download them, load {request.repo} with --revision {request.revision}."
        )
    else:
        conversion.make(commit, lambda: folder, progress=request.progress)


def _download_settings(request: HubRequest, commit: str, failure: Record) -> str | None:
    """Download the small files of `commit` that the cache lacks, or return why that failed.

    A failure is recorded, so that the starts of the next day do not wait for the hub.
    """
    if request.offline:
        return "Offline mode forbids asking for them."
    if not os.access(request.cache, os.W_OK):
        return f"{request.cache} cannot be written."
    with contextlib.suppress(OSError):
        if 0 <= time.time() - failure.path.stat().st_mtime < _RETRY_SECONDS:
            return "The last attempt to download them failed."

    from ..convert.hf.files import settings_files
    from .failures import check_request
    from .repository import RemoteRepository

    try:
        check_request(request)
        repository = RemoteRepository(dataclasses.replace(request, revision=commit))
        for file in settings_files(repository.files, pinned_plugins(request.pins)):
            repository.get(file)
    except LlamaloomError as error:
        failure.save([])
        return str(error)
    with contextlib.suppress(OSError):
        failure.path.unlink()
    return None
