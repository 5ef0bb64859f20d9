"""Resolves a model's name to its GGUF and mmproj files, from the cache if they are there."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from . import names
from .conversions import conversion_pins
from .local import convert_folder, list_folder, local_model, split_folder
from .projectors import if_encoder
from .request import HubRequest, absolute, own_cache
from .upgrades import upgrade_conversion

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:\w+)?")


def is_repository(name: str) -> bool:
    """Whether it has the form of one. A path may have that too."""
    return bool(_REPOSITORY.fullmatch(name))


def find_model(
    model: str | os.PathLike[str],
    *,
    token: str | None = None,
    offline: bool = False,
    plugins: Sequence[str] = (),
    progress: bool = False,
) -> Path:
    """The GGUF file for a path, or for a repository's name if no such path exists.

    Here and below, `plugins` are pins, which choose the plugins that convert a checkpoint.
    """
    if isinstance(model, str) and is_repository(model) and not os.path.lexists(model):
        model = fetch_model(model, token=token, offline=offline, plugins=plugins, progress=progress)
    return local_model(model, plugins=plugins, progress=progress)


def model_at_hand(model: str, plugins: Sequence[str] = ()) -> Path | None:
    """What `find_model` would give, if that takes no download and no conversion."""
    if os.path.lexists(model) or not is_repository(model):
        return Path(model) if os.path.isfile(model) else None
    return HubRequest.make(*names.split_quant(model), pins=conversion_pins(plugins)).record.load()


def fetch_checkpoint(
    repo: str,
    *,
    revision: str | None,
    token: str | None,
    offline: bool,
    plugins: Sequence[str] = (),
    progress: bool,
) -> Path:
    """The folder of a repository's safetensors, in the download cache."""
    from .download import download_checkpoint

    return download_checkpoint(
        HubRequest.make(
            repo,
            "safetensors",
            revision=revision,
            token=token,
            offline=offline,
            pins=conversion_pins(plugins),
            progress=progress,
        )
    )


def fetch_model(
    name: str,
    *,
    filename: str | None = None,
    additional_files: Sequence[str] = (),
    revision: str | None = None,
    cache_dir: Path | None = None,
    local_dir: Path | None = None,
    token: str | None = None,
    offline: bool = False,
    plugins: Sequence[str] = (),
    progress: bool = False,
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
            folder,
            files,
            quant,
            cache=own_cache(cache_dir),
            local_dir=local_dir,
            plugins=plugins,
            progress=progress,
        )

    request = HubRequest.make(
        *names.split_quant(name),
        filename=filename or None,
        additional_files=tuple(additional_files),
        revision=revision,
        cache_dir=cache_dir,
        local_dir=local_dir,
        token=token,
        offline=offline,
        pins=conversion_pins(plugins),
        progress=progress,
    )
    if request.settled and (path := request.record.load()):
        upgrade_conversion(request, path)
        return path

    from .download import download_model

    return download_model(request)


def find_projector(
    source: str | os.PathLike[str],
    *,
    token: str | None = None,
    revision: str | None = None,
    offline: bool = False,
    plugins: Sequence[str] = (),
    progress: bool = False,
) -> Path | None:
    """The mmproj file of `repo[:quant]` or `folder[:quant]`, or None without a usable encoder.

    As with `fetch_model`, the hub is asked only the first time, or if `revision` names a branch.
    """
    folder, quant = split_folder(os.fspath(source))
    if folder is not None:
        files = list_folder(folder)
        if not names.has_safetensors(files):
            return folder / found if (found := names.choose_projector(files, quant)) else None
        return if_encoder(
            folder,
            lambda: convert_folder(
                folder,
                files,
                names.projector_type(quant),
                cache=own_cache(),
                mmproj=True,
                plugins=plugins,
                progress=progress,
            ),
        )
    if not (isinstance(source, str) and is_repository(source)) or os.path.lexists(source):
        return None

    request = HubRequest.make(
        *names.split_quant(source),
        mmproj=True,
        revision=revision,
        token=token,
        offline=offline,
        pins=conversion_pins(plugins),
        progress=progress,
    )
    if request.settled and ((path := request.record.load()) or request.text_only.exists()):
        return path

    from .download import download_projector

    return download_projector(request)
