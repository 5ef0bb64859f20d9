"""The files that go with a model: its vision encoder and its draft model."""

import os
from pathlib import Path
from typing import Any

from ..config.engine import EngineOptions
from ..errors import InputError, LlamaloomError
from ..hub import find_model, find_projector
from ..hub.projectors import warn_of_unusable_encoder


def with_companions(
    options: EngineOptions,
    source: str | os.PathLike[str] | None,
    *,
    revision: str | None = None,
    **access: Any,
) -> EngineOptions:
    """The options with local files for both. `source` is None if an encoder comes later.

    `access` is a hub's `token`, `offline` and `progress`.
    """
    found: dict[str, Any] = {}
    access["plugins"] = options.plugins
    if isinstance(options.draft_model, str):
        found["draft_model"] = str(find_model(options.draft_model, **access))
    if options.encoder_path() is None and options.mmproj_auto and source is not None:
        required = options.needs_encoder()
        if path := own_encoder(source, required=required, revision=revision, **access):
            found["optional_mmproj"] = str(path)
    elif options.mmproj is not None and os.path.isdir(options.mmproj):
        if not (path := find_projector(options.mmproj, **access)):
            raise InputError(f"{options.mmproj} has no image encoder that is supported.")
        found["mmproj"] = str(path)
    options = options.model_copy(update=found)
    if options.needs_encoder() and options.encoder_path() is None and source is not None:
        raise InputError("image_min_tokens and image_max_tokens have no effect without mmproj.")
    return options


def own_encoder(
    source: str | os.PathLike[str], *, required: bool = False, **access: Any
) -> Path | None:
    """The mmproj file of a model's repository or folder.

    A failure to download or convert it is only a warning, unless it is `required`.
    """
    try:
        return find_projector(source, **access)
    except LlamaloomError as error:
        if required:
            raise
        warn_of_unusable_encoder(error)
        return None
