"""What Ollama's routes share: model names, times, `keep_alive` and `options`."""

import math
import re
import time
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ....api.capabilities import Capability
from ...http import notes
from ...http.context import Body, RequestContext
from ...served_model import ServedModel

NDJSON = "application/x-ndjson"
LINES: dict[int | str, dict[str, Any]] = {200: {"content": {NDJSON: {}}}}
"""The OpenAPI description of a route that can stream."""
_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_MAX_DURATION_CHARACTERS = 64
FOREVER = 2**63 / 1e9
"""The longest duration of Go, in seconds, which is how Ollama reports a model that stays."""


def _seconds(given: float | str) -> float:
    """A number of seconds, or a duration of Go's such as 1h30m. A negative one is forever."""
    if isinstance(given, str):
        form = rf"[+-]?(0|({_PART})+)"
        if len(given) > _MAX_DURATION_CHARACTERS or not re.fullmatch(form, given):
            raise ValueError("should be a number of seconds, or a duration such as 10m or 1h30m")
        size = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, given))
        given = -size if given.startswith("-") else size
    return given if 0 <= given < FOREVER else math.inf


class ModelBody(Body):
    """The fields of every request that runs a model."""

    options: dict[str, Any] = Field({}, max_length=256, examples=[{"num_predict": 16}])
    keep_alive: Annotated[float | str, AfterValidator(_seconds)] | None = Field(
        None, description="how long the model stays loaded when idle; negative is forever"
    )


async def borrow(
    ctx: RequestContext, body: ModelBody, *, working: bool = True, needs: Capability = "generate"
) -> ServedModel:
    """The request's model, which then stays loaded for its `keep_alive`."""
    registry = ctx.server.model_registry
    served = await ctx.borrow(body.model, working=working, needs=needs)
    if body.keep_alive is not None and ctx.server.replica:
        notes.ignore(["keep_alive"])
    elif body.keep_alive is not None:
        for entry in registry.entries:
            if entry.served is served:
                registry.keep_alive(entry, float(body.keep_alive))
    return served


def tagged(name: str) -> str:
    """A name with a tag. Clients add `:latest` to one that has none, and then look for that."""
    return name if ":" in name else f"{name}:latest"


def timestamp(seconds: float | None = None) -> str:
    moment = time.time() if seconds is None else seconds
    return datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="microseconds")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
