"""The plugin contract.

A plugin is a module that an entry point in the group `llamaloom` names. It implements any of
the hooks with `@hookimpl`. Hooks run once, at discovery, and return `Spec`s: a name, and
where to import the class from if a model turns out to need it.

The module states the version of this contract, and of `nn`, that it was written for, as in
`LLAMALOOM_CONTRACT = 2`. One that does not counts as written for the first.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pluggy

from ..modelfile import TokenKind, Vocabulary
from .backend import Backend
from .chat import ChatFormat, Elements, Keywords, Message, NamedTemplate, Notation, Tagged
from .command import Command
from .conversion import (
    CheckpointFiles,
    QuantRules,
    TokenizerConverter,
)
from .drafter import Draft, DraftBudget, Drafter, DrafterContext, DraftKind, DraftRequest
from .route import Route, RouteContext
from .sampler import Candidates, Frame, Guide, Sampler, SamplerContext, Stage, StandardStage
from .step import Record, Step, StepModel
from .tokenizer import Tokenizer

__all__ = [
    "CONTRACT",
    "Backend",
    "Candidates",
    "ChatFormat",
    "CheckpointFiles",
    "Command",
    "Draft",
    "DraftBudget",
    "DraftKind",
    "DraftRequest",
    "Drafter",
    "DrafterContext",
    "Elements",
    "Frame",
    "Guide",
    "Keywords",
    "Message",
    "NamedTemplate",
    "Notation",
    "QuantRules",
    "Record",
    "Route",
    "RouteContext",
    "Sampler",
    "SamplerContext",
    "Spec",
    "Stage",
    "StandardStage",
    "Step",
    "StepModel",
    "Tagged",
    "TokenKind",
    "Tokenizer",
    "TokenizerConverter",
    "Vocabulary",
    "hookimpl",
]

CONTRACT = 2
"""The contract's version, which rises with each addition. Older plugins go on working."""

hookimpl = pluggy.HookimplMarker("llamaloom")
_hookspec = pluggy.HookspecMarker("llamaloom")


@dataclass(frozen=True)
class Spec:
    """A hook's answer: the name of what a plugin provides, and where its class is."""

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


@_hookspec
def llamaloom_steps() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Step`, each named as a pipeline's `uses` names it."""


@_hookspec
def llamaloom_chat_templates() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `NamedTemplate`, each named as `--chat-template` names it."""


@_hookspec
def llamaloom_tokenizer_converters() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `TokenizerConverter`."""


@_hookspec
def llamaloom_quant_rules() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `QuantRules`, each named by the `general.architecture` that it is for."""


@_hookspec
def llamaloom_drafters() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Drafter`, each named as `--drafter` names it."""


@_hookspec
def llamaloom_commands() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Command`, each named by its word on the command line."""


@_hookspec
def llamaloom_routes() -> Iterable[Spec]:  # type: ignore[empty-body]
    """Subclasses of `Route`, each named by its path, such as `/v1/summaries`."""
