"""The files that go with a model: its image encoder and its draft model."""

import os
from typing import Any

from ..config.engine import EngineOptions
from ..errors import InputError
from ..hub import find_model, find_projector


def with_companions(
    options: EngineOptions,
    source: str | os.PathLike[str] | None,
    *,
    revision: str | None = None,
    **access: Any,
) -> EngineOptions:
    """With local files for both. `source` names the model, or is None if an encoder comes later.

    `access` is a hub's `token`, `offline` and `progress`.
    """
    found: dict[str, Any] = {}
    if isinstance(options.draft_model, str):
        found["draft_model"] = str(find_model(options.draft_model, **access))
    if options.mmproj is None and options.mmproj_auto and source is not None:
        if path := find_projector(source, revision=revision, **access):
            found["mmproj"] = str(path)
    elif options.mmproj is not None and os.path.isdir(options.mmproj):
        if not (path := find_projector(options.mmproj, **access)):
            raise InputError(f"{options.mmproj} has no image encoder that is supported.")
        found["mmproj"] = str(path)
    options = options.model_copy(update=found)
    limited = options.image_min_tokens or options.image_max_tokens
    if limited and options.mmproj is None and source is not None:
        raise InputError("image_min_tokens and image_max_tokens have no effect without mmproj.")
    return options
