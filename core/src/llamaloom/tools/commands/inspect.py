"""`inspect`: describes a GGUF model without loading it."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...chat import Chat
from ...config.engine import EngineOptions
from ...config.options import LoadOptions
from ...config.validation import PathName, checked, validate
from ...convert.gguf.writer import TensorSummary
from ...engine.planning import plan_model
from ...errors import LlamaloomError
from ...hub import find_model
from ...modelfile import ModelFile
from ...modelfile.damage import find_damage
from ...plugins import installed_plugins
from ...runtime.planning.memory_estimate import measure
from ...runtime.planning.plan import Plan
from ...runtime.planning.scheduler import PlannedModel, make_tokenizer

_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class Memory:
    """The estimated memory use with a full KV cache, in bytes over all devices."""

    weights: int
    context: int
    working: int
    total: int
    tokens: int
    """What the context holds."""


@dataclass(frozen=True)
class ReplyFormat:
    """How the model writes tool calls and reasoning, as found from its chat template."""

    name: str
    """A value of `tool_format`, or "derived"."""
    call: str
    """The pattern of a reply with one call."""
    reasoning: list[str]
    """The opening and the closing marker, or none."""


@dataclass(frozen=True)
class Description:
    """A model's metadata, tensors and estimated memory use."""

    files: list[Path]
    architecture: str | None
    parameters: int
    size: int
    """Of the tensors, in bytes."""
    metadata: dict[str, Any]
    tensors: list[TensorSummary]
    chat_template: str | None
    chat_format: ReplyFormat | None
    """None without a working template and tokenizer."""
    memory: Memory | None
    cannot_run: str | None
    """Why there is no `memory`."""
    damage: dict[str, str] | None
    """With `check_tensors`: what is wrong with each damaged tensor."""


@checked
def inspect(
    model: PathName, *, check_tensors: bool = False, progress: bool = False, **options: Any
) -> Description:
    """Describe a model without loading it. The memory is for these `options` of loading."""
    settings = validate(EngineOptions, options)
    path = find_model(model, plugins=settings.plugins, progress=progress)
    with ModelFile(path, overrides=settings.kv_overrides, shards=settings.shards) as file:
        memory = reason = None
        try:
            memory = _memory(measured_plan(file, settings).plan)
        except LlamaloomError as error:
            reason = str(error)
        tensors = [
            TensorSummary(t.name, t.shape, t.type.name, t.nbytes) for t in file.tensors.values()
        ]
        texts = {key: value for key, value in file.metadata.items() if isinstance(value, str)}
        return Description(
            files=sorted(file.files),
            architecture=texts.get("general.architecture"),
            parameters=sum(math.prod(tensor.shape) for tensor in tensors),
            size=sum(tensor.size for tensor in tensors),
            metadata={key: _plain(value) for key, value in file.metadata.items()},
            tensors=tensors,
            chat_template=texts.get(_TEMPLATE),
            chat_format=_reply_format(file, settings) if _TEMPLATE in texts else None,
            memory=memory,
            cannot_run=reason,
            damage=find_damage(file, progress=progress) if check_tensors else None,
        )


def measured_plan(file: ModelFile, options: LoadOptions) -> PlannedModel:
    """A plan with its compute buffers measured. It may not fit, and its machine is closed."""
    plugins = installed_plugins().pinned(options.plugins)
    planned = plan_model(file, plugins, options, must_fit=False)
    with contextlib.closing(planned.machine):
        sizes = planned.plan.compute_buffers or measure(*planned).compute_buffers
    return planned._replace(plan=dataclasses.replace(planned.plan, compute_buffers=sizes))


def _reply_format(file: ModelFile, options: LoadOptions) -> ReplyFormat | None:
    plugins = installed_plugins().pinned(options.plugins)
    try:
        found = Chat(make_tokenizer(file, plugins, options.tokenizer), file, plugins).detected()
    except LlamaloomError:
        return None
    form = found.format
    call = "".join([form.before, *form.calls[:1], form.after])
    return ReplyFormat(found.name, call, list(form.reasoning) if found.reasons else [])


def _memory(plan: Plan) -> Memory:
    weights, context, working = map(sum, zip(*plan.usage().values(), strict=True))
    return Memory(weights, context, working, weights + context + working, plan.kv_cache.cells)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    nested = isinstance(value, list) and value and not isinstance(value[0], str)
    return list(map(_plain, value)) if nested else value
