"""Decides whether a model is loaded with a draft head."""

import dataclasses
import functools
import math

from ... import nn
from ...config.engine import EngineOptions
from ...errors import InputError, LlamaloomError
from ...hub import find_model
from ...modelfile import ModelFile
from ...plugins import Plugins
from ...runtime.definition import ModelDefinition
from ...runtime.loading.draft_head import has_mtp, is_draft_head, with_draft_file, with_mtp
from ...runtime.loading.weights import resident_bytes
from ...runtime.planning.memory_estimate import measure
from ...runtime.planning.scheduler import PlannedModel, define_model, schedule

_MAX_SHARE = 0.9  # Of the free memory, for the weights.


def head_path(plugins: Plugins, options: EngineOptions) -> str | None:
    """The draft model's file, if that is a draft head."""
    source = dict(options.named_drafters()).get("model")
    if not (source and options.draft_max):
        return None
    with ModelFile(path := find_model(source, plugins=options.plugins)) as file:
        return str(path) if is_draft_head(file, plugins) else None


def define_as_asked(file: ModelFile, plugins: Plugins, options: EngineOptions) -> ModelDefinition:
    """The model with the draft head that the options name, if they do."""
    definition, mtp = define_model(file, plugins, options), "mtp" in dict(options.named_drafters())
    if (path := head_path(plugins, options)) is None:
        return with_mtp(definition, file) if mtp and options.draft_max else definition
    if options.places_draft_model:
        raise InputError(
            f"{path} is a draft head, which shares the model's devices and context. "
            "Leave out -ngld, -devd and -cd."
        )
    with ModelFile(path) as own:
        joined = with_draft_file(definition, file, own, plugins, options.config_overrides())
    if mtp and isinstance(joined.head, nn.DraftModel):
        raise InputError(f"A model has one draft head. Leave out either --mtp or {path}.")
    return joined


def with_default_mtp(
    planned: PlannedModel, file: ModelFile, plugins: Plugins, options: EngineOptions
) -> PlannedModel:
    """The plan with the file's MTP layer if that is safe, and with a note that says why."""
    if planned.definition.head:
        where = planned.definition.draft_path
        return _noted(planned, f"The draft head in {where} drafts." if where else "MTP drafts.")
    if not (planned.plan.continues_text and has_mtp(planned.plan.model.config, file)):
        return planned
    if options.mtp is False or not options.draft_max or "mtp" not in plugins.drafters.offers:
        return _noted(planned, "The MTP layer is not loaded, as asked.")
    if options.draft_model is not None or options.names_draft_head:
        return _noted(planned, "The MTP layer is not loaded beside a draft model. --mtp loads it.")
    unlike = "The MTP layer is not loaded, as drafts could change the rounding. --mtp loads it."
    if not planned.batch_invariant:
        return _noted(planned, unlike)
    machine = planned.machine
    try:
        definition = with_mtp(define_model(file, plugins, options), file)
        measuring = functools.partial(measure, definition, machine)
        tried = PlannedModel(
            definition, machine, schedule(definition, file, machine, options, measuring)
        )
        measuring(tried.plan)  # A graph that cannot be built would fail every request.
    except Exception as error:  # A plugin's too: the model runs without it.
        cause = str(error) if isinstance(error, LlamaloomError) else repr(error)
        return _noted(planned, f"The MTP layer is not loaded. {cause}")
    if not tried.batch_invariant:
        return _noted(planned, unlike)
    weights, fewer = tried.plan.weights, tried.plan.max_sequences < planned.plan.max_sequences
    room = math.inf if machine.free is None else _MAX_SHARE * machine.free
    if weights.streams or fewer or resident_bytes(weights.placements.values()) > room:
        return _noted(planned, "The MTP layer is not loaded, for want of memory. --mtp loads it.")
    return _noted(tried, "MTP drafts while that pays. --no-mtp turns it off.")


def _noted(planned: PlannedModel, reason: str) -> PlannedModel:
    notes = planned.plan.notes._replace(reasons=[*planned.plan.notes.reasons, reason])
    return planned._replace(plan=dataclasses.replace(planned.plan, notes=notes))
