"""What the server has and how it is: health, metrics, properties and models."""

import math
import time
from typing import Any

import prometheus_client
from fastapi import Response

from ... import __version__
from ...convert.quantize.quant_types import file_type_name
from ...errors import ChatTemplateError, InputError, LlamaloomError
from .. import fields
from ..http.context import Body, ContextDependency, Json, RequestContext, make_router
from ..http.errors import HTTPError
from ..registry import ModelEntry
from ..served_model import ServedModel
from .llama_server.slots import is_set

router = make_router()
_CAPABILITIES = "tools tool_calls parallel_tool_calls system_role string_content typed_content"
"""What every chat supports, since messages are rewritten to fit its template."""


@router.get("/health")
@router.head("/health", include_in_schema=False)
@router.get("/v1/health", include_in_schema=False)
async def health(ctx: ContextDependency, fail_on_no_slot: str = "") -> Response:
    registry = ctx.server.model_registry
    if registry.starting:
        return _unhealthy("loading model", "Loading model")
    total = sum(served.slots.count for served in registry.loaded)
    busy = sum(min(one.batch_scheduler.running, one.slots.count) for one in registry.loaded)
    counts = {"slots_idle": total - busy, "slots_processing": busy}
    faults = [registry.recover(), *(one.executor.fault for one in registry.loaded)]
    for fault in filter(None, faults):
        shown = isinstance(fault, LlamaloomError) and not ctx.server.keys.needed
        cause = fault if shown else type(fault).__name__
        return _unhealthy("error", f"The engine has failed: {cause}", **counts)
    if total and busy == total and is_set(fail_on_no_slot):
        return _unhealthy("no slot available", "no slot available", **counts)
    return Json({"status": "ok", **counts})


def _unhealthy(status: str, message: str, **counts: int) -> Response:
    error = HTTPError(503, message)
    return Json({"status": status, **counts, **error.body("/health")}, 503, error.headers)


@router.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(ctx: ContextDependency) -> Response:
    if not ctx.server.options.metrics:
        raise HTTPError(404, "This server was started with --no-metrics.")
    text = prometheus_client.generate_latest(ctx.server.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/props")
async def props(ctx: ContextDependency, model: str | None = None) -> Response:
    served, options = await ctx.borrow(model, working=False), ctx.server.options
    tokenizer = served.model.tokenizer
    defaults = served.inputs.params({}).sampling
    settings = fields.settings_of(served, defaults, fields.GenerationBody())
    try:
        template = served.inputs.chat.source
    except ChatTemplateError:
        template = ""

    def spelled(token: int | None) -> str:
        piece = b"" if token is None else tokenizer.piece(token, special=True)
        return piece.decode(errors="replace")

    return Json(
        {
            "default_generation_settings": {"params": settings, "n_ctx": served.context},
            "total_slots": served.slots.count,
            "model_alias": served.name,
            "model_path": str(served.path),
            "model_ftype": _file_type(served),
            "modalities": {
                "vision": served.model.vision_encoder is not None,
                "audio": False,
                "video": False,
            },
            "media_marker": "<__media__>",
            "endpoint_slots": options.slots,
            "endpoint_props": False,
            "endpoint_metrics": options.metrics,
            "ui": options.ui,
            "webui": options.ui,
            "chat_template": template,
            "chat_template_caps": {
                **{f"supports_{one}": bool(template) for one in _CAPABILITIES.split()},
                "supports_reasoning_effort": "reasoning_effort" in template,
            },
            "bos_token": spelled(tokenizer.bos),
            "eos_token": spelled(tokenizer.eos),
            "build_info": f"llamaloom-{__version__}",
            "is_sleeping": False,
        }
    )


@router.get("/v1/models")
@router.get("/models", include_in_schema=False)
async def models(ctx: ContextDependency) -> Response:
    ctx.server.model_registry.refresh()
    entries = ctx.server.model_registry.entries
    data, listed = [_describe(ctx, entry) for entry in entries], list(map(_as_in_ollama, entries))
    return Json({"object": "list", "data": data, "models": listed, "has_more": False})


@router.get("/v1/models/{name:path}")
async def model(name: str, ctx: ContextDependency) -> Response:
    return Json(_describe(ctx, ctx.server.model_registry.find(name)))


@router.post("/models/load")
async def load(body: Body, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    await ctx.borrow(_named(ctx, body), working=False)
    return Json({"success": True})


@router.post("/models/unload")
async def unload(body: Body, ctx: ContextDependency) -> Response:
    """Unload a model. The next request for it loads it again."""
    fields.report_unread(body.rest)
    await ctx.server.model_registry.unload(ctx.server.model_registry.find(_named(ctx, body)))
    return Json({"success": True})


def _named(ctx: RequestContext, body: Body) -> str | None:
    if not body.model and len(ctx.server.model_registry.entries) > 1:
        raise InputError("model is missing. See /v1/models.")
    return body.model


def _describe(ctx: RequestContext, entry: ModelEntry) -> dict[str, Any]:
    return {
        "id": entry.spec.name,
        "aliases": entry.spec.names[1:],
        "object": "model",
        "created": ctx.server.started,
        "owned_by": "llamaloom",
        "type": "model",  # This and the next two are Anthropic's.
        "display_name": entry.spec.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ctx.server.started)),
        "status": {"value": entry.status},
        "meta": _meta(entry.served) | _residence(entry, entry.served) if entry.served else None,
        "architecture": _modalities(entry.served) if entry.served else None,
    }


def _residence(entry: ModelEntry, served: ServedModel) -> dict[str, Any]:
    memory = entry.size or sum(used.total for used in served.plan.usage().values())
    return {"memory": memory, "device": served.plan.where(), "expires_at": entry.expires_at}


def _as_in_ollama(entry: ModelEntry) -> dict[str, Any]:
    name, served = entry.spec.name, entry.served
    details = {"format": "gguf", "family": served.plan.model.architecture if served else ""}
    able = ["embedding" if served and not served.generates else "completion"]
    able += ["multimodal"] if served and served.model.vision_encoder else []
    return {"name": name, "model": name, "type": "model", "capabilities": able, "details": details}


def _file_type(served: ServedModel) -> str:
    return file_type_name(served.model.file.metadata.get("general.file_type"))


def _modalities(served: ServedModel) -> dict[str, list[str]]:
    return {
        "input_modalities": ["text"] if served.model.vision_encoder is None else ["text", "image"],
        "output_modalities": ["text"] if served.generates else [],
    }


def _meta(served: ServedModel) -> dict[str, int | str]:
    config, tensors = served.plan.model.config, served.model.file.tensors.values()
    return {
        "n_vocab": served.model.vocab_size,
        "n_ctx": served.context,
        "n_ctx_train": config.context_length,
        "n_embd": config.width,
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "ftype": _file_type(served),
        "size": sum(tensor.nbytes for tensor in tensors),
    }
