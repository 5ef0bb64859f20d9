"""Downloads a model, an mmproj file or a checkpoint, and records it in the cache."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import ModelNotFoundError
from ..modelfile import ModelFile
from . import names
from .conversions import pinned_plugins
from .projectors import describes_encoder, if_encoder
from .repository import RemoteRepository, Repository, from_repository
from .request import HubRequest
from .upgrades import conversion_for, lacks_settings


def download_model(request: HubRequest) -> Path:
    def take(repository: Repository) -> Path:
        files, whole = _gather(request, repository), isinstance(repository, RemoteRepository)
        # The cache holds only some of a repository's files, so the default among them is a stopgap.
        if whole or request.quant or request.filename or not names.gguf_models(repository.files):
            request.record.save(files)
        if whole or _settings_folder(repository):
            _note_kind(request, repository)
        return files[0]

    if not os.path.exists(request.storage):
        request.begun.save([])
    finished = False
    try:
        path, finished = from_repository(request, take, request.record.load), True
        return path
    finally:
        if finished or not os.path.exists(request.storage):
            with contextlib.suppress(OSError):
                request.begun.path.unlink()


def download_projector(request: HubRequest) -> Path | None:
    def take(repository: Repository) -> Path | None:
        if path := _gather_projector(request, repository):
            request.record.save([path])
        elif isinstance(repository, RemoteRepository):
            request.text_only.save([])
        return path

    # Fetching the model itself has said if the hub does not answer.
    return from_repository(request, take, request.record.load, quiet=True)


def download_checkpoint(request: HubRequest) -> Path:
    def take(repository: Repository) -> Path:
        if "config.json" not in repository.files:
            raise ModelNotFoundError(
                f"{request.source} has no config.json, so it holds no checkpoint to convert."
            )
        if not _is_complete(repository):
            raise ModelNotFoundError(f"The cached copy of {request.repo} lacks its settings.")
        folder = _download_checkpoint(request, repository)
        request.record.save([folder / "config.json"])  # By which `llamaloom cache` knows of it.
        return folder

    return from_repository(request, take)


def download_files(request: HubRequest, files: Sequence[str]) -> Path:
    def take(repository: Repository) -> Path:
        for file in files:
            if file not in repository.files:
                raise ModelNotFoundError(f"{request.source} has no {file}.")
        request.record.save(paths := [repository.get(file) for file in files])
        return paths[0].parent

    return from_repository(request, take)


def _gather(request: HubRequest, repository: Repository) -> list[Path]:
    """The model's files, and then the additional ones."""
    files, source = repository.files, request.source
    shards = names.choose(files, request.quant, request.filename, source=source)
    additional = [
        shard
        for pattern in request.additional_files
        for shard in names.all_shards(
            names.find_by_pattern(files, pattern, source=source), files, source=source
        )
    ]
    if shards:
        paths = [repository.get(shard, request.local_dir) for shard in shards]
        ModelFile(paths[0]).close()
    elif "config.json" not in files:
        raise ModelNotFoundError(
            f"{source} has neither a GGUF model nor the config.json of a whole checkpoint. "
            f"It has: {names.listing(sorted(files)) or 'no files'}. "
            "Name a repository that holds one of those."
        )
    else:
        paths = [_converted(request, repository, request.quant or names.DEFAULT_CONVERSION)]
    return paths + [repository.get(file, request.local_dir) for file in additional]


def _gather_projector(request: HubRequest, repository: Repository) -> Path | None:
    if file := names.choose_projector(repository.files, request.quant):
        ModelFile(path := repository.get(file)).close()
        return path
    if not (folder := _settings_folder(repository)):
        return None
    return if_encoder(
        folder, lambda: _converted(request, repository, names.projector_type(request.quant))
    )


def _settings_folder(repository: Repository) -> Path | None:
    """The folder of config.json, if the repository's model is a checkpoint."""
    if "config.json" not in repository.files or names.gguf_models(repository.files):
        return None
    return repository.get("config.json").parent


def _note_kind(request: HubRequest, repository: Repository) -> None:
    """Record whether the model is text only, so that looking for its mmproj costs nothing."""
    folder = _settings_folder(repository)
    if names.choose_projector(repository.files, None) or (folder and describes_encoder(folder)):
        with contextlib.suppress(OSError):
            request.text_only.path.unlink()
    else:
        request.text_only.save([])


def _is_complete(repository: Repository) -> bool:
    """The hub lists every file, while the cache has only those that were asked for."""
    return isinstance(repository, RemoteRepository) or not lacks_settings(repository.files)


def _converted(request: HubRequest, repository: Repository, quant: str) -> Path:
    return conversion_for(request, quant).make(
        repository.commit,
        lambda: _download_checkpoint(request, repository),
        progress=request.progress,
        complete=_is_complete(repository),
    )


def _download_checkpoint(request: HubRequest, repository: Repository) -> Path:
    """The small files come first, so that what cannot be converted is refused early."""
    from ..convert.hf.checkpoint import check_checkpoint
    from ..convert.hf.files import settings_files, weight_files

    folder, plugins = repository.get("config.json").parent, pinned_plugins(request.pins)
    for file in settings_files(repository.files, plugins):
        repository.get(file)
    weights = weight_files(folder, repository.files, source=request.source)
    check_checkpoint(folder, plugins)
    for file in weights:
        repository.get(file)
    return folder
