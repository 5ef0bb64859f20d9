"""Detects a checkpoint's vision encoder, and falls back to text only if it is unsupported."""

import json
from collections.abc import Callable
from pathlib import Path

from ..errors import LlamaloomError, warn


def describes_encoder(folder: Path) -> bool:
    """A quick look at a checkpoint's config. Converting its model reports one that is damaged."""
    try:
        return bool(json.loads((folder / "config.json").read_bytes()).get("vision_config"))
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def if_encoder(folder: Path, convert: Callable[[], Path]) -> Path | None:
    if not describes_encoder(folder):
        return None

    from ..convert.hf.family import NoEncoderError

    try:
        return convert()
    except NoEncoderError as error:
        warn_of_unusable_encoder(error)
        return None


def warn_of_unusable_encoder(cause: LlamaloomError) -> None:
    """Warn that a model goes on without a vision encoder that nobody asked for by name."""
    warn(
        f"The model takes text only, because its image encoder cannot be used: {cause} "
        "--no-mmproj leaves the encoder out without this warning."
    )
