"""Resolves a model's name to its GGUF and mmproj files, from the cache if they are there."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from typing_extensions import Unpack

from . import names
from .local import convert_folder, list_folder, local_model, split_folder
from .projectors import if_encoder
from .request import HubAccess, HubRequest, absolute
from .upgrades import upgrade_conversion

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:\w+)?")


def is_repository(name: str) -> bool:
    """Whether it has the form of one. A path may have that too."""
    return bool(_REPOSITORY.fullmatch(name))


def is_hub_model(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name means a repository: it has that form, and no such path exists."""
    return isinstance(name, str) and is_repository(name) and not os.path.lexists(name)


def find_model(model: str | os.PathLike[str], **access: Unpack[HubAccess]) -> Path:
    """The GGUF file for a path or a repository's name."""
    if is_hub_model(model):
        model = fetch_model(str(model), **access)
    return local_model(model, **access)


def model_at_hand(model: str, plugins: Sequence[str] = ()) -> Path | None:
    """What `find_model` would give, if that takes no download and no conversion."""
    if not is_hub_model(model):
        return Path(model) if os.path.isfile(model) else None
    return HubRequest.make(*names.split_quant(model), plugins=plugins).record.load()


def fetch_checkpoint(repo: str, **access: Unpack[HubAccess]) -> Path:
    """The folder of a repository's safetensors, in the download cache."""
    from .download import download_checkpoint

    return download_checkpoint(HubRequest.make(repo, "safetensors", **access))


def list_files(repo: str, **access: Unpack[HubAccess]) -> Collection[str]:
    """A repository's files, from the hub or, if that does not answer, from the download cache."""
    from .repository import from_repository

    request = HubRequest.make(repo, None, **access)
    return from_repository(request, lambda repository: repository.files, quiet=True)


def fetch_files(repo: str, files: Sequence[str], **access: Unpack[HubAccess]) -> Path:
    """The folder in the download cache that holds these files of a repository."""
    from .download import download_files

    # `llamaloom cache` knows of it by its record, which must not pass for a model's.
    return download_files(HubRequest.make(repo, "files", **access), files)


def fetch_model(
    name: str,
    *,
    filename: str | None = None,
    additional_files: Sequence[str] = (),
    cache_dir: Path | None = None,
    local_dir: Path | None = None,
    **access: Unpack[HubAccess],
) -> Path:
    """The GGUF file, or first shard, of `repo[:quant]` or `folder[:quant]`.

    `filename` and `additional_files` are paths in the repository, and may have wildcards.
    A model that was fetched before is returned without asking the hub, unless `revision` names a
    branch or tag: pass "main" to update it.
    """
    local_dir = absolute(local_dir) if local_dir else None
    folder, quant = split_folder(name)
    if folder is not None:
        files = list_folder(folder)
        if shards := names.choose(files, quant, filename, source=str(folder)):
            return folder / shards[0]
        return convert_folder(
            folder, files, quant, access, cache_dir=cache_dir, local_dir=local_dir
        )

    request = HubRequest.make(
        *names.split_quant(name),
        filename=filename or None,
        additional_files=tuple(additional_files),
        cache_dir=cache_dir,
        local_dir=local_dir,
        **access,
    )
    if request.settled and (path := request.record.load()):
        upgrade_conversion(request, path)
        return path

    from .download import download_model

    return download_model(request)


def find_projector(source: str | os.PathLike[str], **access: Unpack[HubAccess]) -> Path | None:
    """The mmproj file of `repo[:quant]` or `folder[:quant]`, or None without a usable encoder.

    As with `fetch_model`, the hub is asked only the first time, or if `revision` names a branch.
    """
    folder, quant = split_folder(os.fspath(source))
    if folder is not None:
        files = list_folder(folder)
        if not names.has_safetensors(files):
            return folder / found if (found := names.choose_projector(files, quant)) else None
        kind = names.projector_type(quant)
        return if_encoder(folder, lambda: convert_folder(folder, files, kind, access, mmproj=True))
    if not is_hub_model(source):
        return None

    request = HubRequest.make(*names.split_quant(str(source)), mmproj=True, **access)
    if request.settled and ((path := request.record.load()) or request.text_only.exists()):
        return path

    from .download import download_projector

    return download_projector(request)
