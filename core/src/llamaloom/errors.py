"""The exceptions. Each message says what was wrong, where, and what to do."""

import difflib
import warnings
from collections.abc import Iterable, Sequence


class LlamaloomError(Exception):
    """The base of every error that llamaloom raises on purpose."""


class InputError(LlamaloomError, ValueError):
    """An option, prompt or token that cannot be used."""


class ContextOverflowError(InputError):
    """More tokens than the context holds."""

    tokens = context = 0
    """The two counts, if a prompt is what does not fit."""


class ConstraintError(InputError):
    """A grammar, schema, pattern or ban that cannot be compiled or enforced."""


class StateError(InputError):
    """A saved state that is damaged, is another model's, or cannot be read or written."""


class OutputError(LlamaloomError, ValueError):
    """A model's answer cannot be read as the type that was asked for."""


class QueueFullError(LlamaloomError):
    """More calls are waiting than `max_queue` allows."""


class UnsupportedError(LlamaloomError, NotImplementedError):
    """A valid option or model feature that llamaloom does not implement."""


class ModelFileError(LlamaloomError, ValueError):
    """A model file that is damaged, or is not what it claims to be."""


class ModelNotFoundError(ModelFileError, FileNotFoundError):
    """A model file, shard or repository that does not exist."""


class DownloadError(LlamaloomError):
    """A model that could not be fetched from the hub."""


class ConversionError(LlamaloomError):
    """A checkpoint that could not be converted to GGUF."""


class ChatTemplateError(LlamaloomError):
    """A chat template that is absent or does not render."""


class PluginError(LlamaloomError):
    """A plugin that is absent, broken, duplicated or built for another ggml."""


class GgmlMismatchError(PluginError):
    """A backend that was compiled from another ggml source than core."""


class ComputeError(LlamaloomError, RuntimeError):
    """Memory could not be allocated, or running the model failed."""


class LlamaloomWarning(UserWarning):
    """Something asked for was not possible, and the work goes on without it."""


def warn(message: str, *, stacklevel: int = 2) -> None:
    """Issue a `LlamaloomWarning`. `stacklevel` counts from the function that calls this one."""
    warnings.warn(message, LlamaloomWarning, stacklevel=stacklevel + 1)


def abridged(items: Sequence[str], limit: int = 8) -> str:
    """A list for a message: its first items, and how many more there are."""
    more = f"; and {len(items) - limit} more" if len(items) > limit else ""
    return "; ".join(items[:limit]) + more


def nearest_name(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """The known name that is most alike in any letter case, if its likeness reaches `cutoff`."""
    folded = {one.lower(): one for one in known}
    nearest = difflib.get_close_matches(name[:256].lower(), folded, n=1, cutoff=cutoff)
    return folded[nearest[0]] if nearest else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, with a leading space, or nothing."""
    nearest = nearest_name(name, known)
    return "" if nearest is None else f" Did you mean {nearest!r}?"
