"""Removes one model from the caches, and nothing that another model or program needs."""

import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path

from ..errors import InputError, LlamaloomError
from .cache import disk_size, remove_repository
from .catalog import CachedModel, cached_models
from .conversions import pinned_plugins
from .records import read_records
from .request import HubRequest, is_commit, own_cache
from .unfinished import remove_abandoned


def remove_model(model: CachedModel) -> int:
    """Remove its conversion and its download, and return their bytes.

    What it shares with other models, such as a checkpoint, goes with the last of them.
    """
    name, conversions = model.names[0], own_cache() / "models"
    others = [one for one in cached_models() if one.path != model.path]
    siblings = [one for one in others if one.names[0].source == name.source]
    files = {*model.files, *filter(None, [model.projector])}
    storage = None if name.local else HubRequest.make(name.source, None).storage
    if storage and model.commit and all(one.commit != model.commit for one in siblings):
        files.update(_checkpoint_files(storage, model.commit, model.pins))
    files -= {file for one in others for file in (*one.files, one.projector)}

    converted = {file for file in files if file.parent == conversions}
    downloaded = {file for file in files if storage and storage / "snapshots" in file.parents}
    records = [record for record, _, paths in read_records(own_cache()) if paths[0] in files]
    size = disk_size(converted | downloaded)
    try:
        if storage:
            _remove_downloads(storage, downloaded)
        for file in converted:
            file.unlink(missing_ok=True)
        for record in records:
            # `llamaloom cache` knows by these of what else the repository's folder holds.
            if not (storage and storage.exists() and "repo" in record.key):
                record.path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{model.name} cannot be removed: {error}.") from None
    return size


def _checkpoint_files(storage: Path, commit: str, pins: tuple[str, ...]) -> list[Path]:
    """Those that conversion reads. Other programs may have put more beside them."""
    from ..convert.hf.files import settings_files, weight_files

    if not is_commit(commit):
        return []
    folder = storage / "snapshots" / commit
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    read = settings_files(present, pinned_plugins(pins))
    with contextlib.suppress(LlamaloomError):  # They are gone already.
        read += weight_files(folder, present, source=str(folder))
    return [folder / file for file in read]


def _remove_downloads(storage: Path, files: Collection[Path]) -> None:
    from huggingface_hub import scan_cache_dir

    from .stderr import hub_logging

    if not storage.is_dir():
        return
    remove_abandoned(storage)
    real = storage.parent.resolve() / storage.name
    wanted = {real / file.relative_to(storage) for file in files}
    with hub_logging(shown=False):
        cache = scan_cache_dir(storage.parent)
        known = (file for repo in cache.repos for one in repo.revisions for file in one.files)
        plan = cache.delete_files(*(file for file in known if file.file_path in wanted))
        # A user may have linked a file of their own into a snapshot.
        blobs = frozenset(blob for blob in plan.blobs if blob.parent == real / "blobs")
        dataclasses.replace(plan, blobs=blobs).execute()
    if any(file.exists() for file in files):
        raise OSError(f"huggingface-hub finds {storage} damaged. See `hf cache ls --show-warnings`")
    left = (path for part in ("snapshots", "blobs") for path in (storage / part).rglob("*"))
    if all(path.is_dir() for path in left) and not storage.is_symlink():
        remove_repository(storage)
