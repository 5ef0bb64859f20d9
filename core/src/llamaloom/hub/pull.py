"""Downloads or updates a model ahead of its use."""

import dataclasses

from typing_extensions import Unpack

from ..errors import DownloadError, InputError, LlamaloomError
from .catalog import CachedModel, cached_models, repository_name
from .projectors import warn_of_unusable_encoder
from .request import DEFAULT_REVISION, DownloadCallback, HubAccess, HubRequest


def pull_model(
    text: str,
    *,
    filename: str | None = None,
    on_download: DownloadCallback | None = None,
    **access: Unpack[HubAccess],
) -> CachedModel:
    """Fetch the latest of a repository's model and its vision encoder. `text` is never a path.

    A `LlamaloomError` that `on_download` raises ends the download.
    """
    from .download import download_model, download_projector

    name = repository_name(text)
    if name.local:
        raise InputError(f"{text!r:.100} is a local checkpoint. Only a repository can be pulled.")
    access["revision"] = access.get("revision") or name.revision or DEFAULT_REVISION
    filename = filename or name.filename
    request = HubRequest.make(
        name.source, name.quant, filename=filename, on_download=on_download, **access
    )
    path = download_model(request)
    try:
        if not request.text_only.exists():
            download_projector(dataclasses.replace(request, filename=None, mmproj=True))
    except DownloadError:
        raise
    except LlamaloomError as error:
        warn_of_unusable_encoder(error)
    for model in cached_models():
        if model.path == path:
            return model
    raise DownloadError(f"{path} could not be recorded in the cache, {request.cache}.")
