"""The plugin contract.

A plugin is a module that an entry point in the group `llamaloom` names. It implements any of
the five hooks with `@hookimpl`. Hooks run once, at discovery, and return `Spec`s: a name, and
where to import the class from if a model turns out to need it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pluggy

from ..modelfile import TokenKind, Vocabulary
from .backend import Backend
from .chat import ChatFormat, Message, Notation, Tagged
from .sampler import Candidates, Frame, Guide, Sampler, SamplerContext, Stage
from .tokenizer import Tokenizer

__all__ = [
    "Backend",
    "Candidates",
    "ChatFormat",
    "Frame",
    "Guide",
    "Message",
    "Notation",
    "Sampler",
    "SamplerContext",
    "Spec",
    "Stage",
    "Tagged",
    "TokenKind",
    "Tokenizer",
    "Vocabulary",
    "hookimpl",
]

hookimpl = pluggy.HookimplMarker("llamaloom")
_hookspec = pluggy.HookspecMarker("llamaloom")


@dataclass(frozen=True)
class Spec:
    name: str
    target: str
    """The class, as `package.module:Name`."""


@_hookspec
def llamaloom_backends() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Backend`."""


@_hookspec
def llamaloom_architectures() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `nn.Model`, each named by the `general.architecture` that it runs."""


@_hookspec
def llamaloom_tokenizers() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Tokenizer`, each named by the `tokenizer.ggml.model` that it reads."""


@_hookspec
def llamaloom_samplers() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Sampler`."""


@_hookspec
def llamaloom_chat_formats() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `ChatFormat`."""
