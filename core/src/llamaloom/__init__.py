"""Runs GGUF language models through plugins."""

from typing import TYPE_CHECKING

from .errors import LlamaloomError

if TYPE_CHECKING:
    from .api import Llama

__all__ = ["Llama", "LlamaloomError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Lazy, so that `llamaloom --help` does not wait for numpy and pydantic.
    if name == "Llama":
        from .api import Llama

        return Llama
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
