"""Watching, saving, restoring and erasing slots."""

import asyncio
import re
import time
from pathlib import Path
from typing import Any, Literal

from fastapi import Response

from ....engine.requests.state_transfer import PrefixEviction, StateTransfer, checked_tokens
from ....engine.state.format import State, pack_state, unpack_state
from ....errors import InputError, StateError, UnsupportedError
from ... import fields
from ...generation import run
from ...http.context import Body, ContextDependency, Json, RequestContext, make_router
from ...http.errors import HTTPError
from ...served_model import ServedModel
from ...slots import Slot

router = make_router()
# Also what Windows would take for a device, a stream, or another name.
_BAD_NAME = re.compile(
    r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)',
    re.IGNORECASE,
)


class SlotBody(Body):
    """The file that a slot is saved to or restored from."""

    filename: str = ""


@router.get("/slots")
async def slots(
    ctx: ContextDependency, model: str | None = None, fail_on_no_slot: str = ""
) -> Response:
    if not ctx.server.options.slots:
        raise HTTPError(404, "This server was started with --no-slots.")
    served = await ctx.borrow(model, working=False)
    if is_set(fail_on_no_slot) and served.batch_scheduler.running >= served.slots.count:
        raise HTTPError(503, "no slot available")
    return Json([_describe(served, *one) for one in enumerate(served.slots.of(ctx.caller))])


@router.post("/slots/{id_slot}")
async def act_on_slot(
    id_slot: int,
    action: Literal["save", "restore", "erase"],
    ctx: ContextDependency,
    body: SlotBody | None = None,
    model: str | None = None,
) -> Response:
    body = body or SlotBody()
    fields.report_unread(body.rest)
    served, started = await ctx.borrow(body.model or model), time.perf_counter()
    served.slots.check(id_slot)
    path = None if action == "erase" else _path(ctx, body.filename)
    while (slot := served.slots.of(ctx.caller)[id_slot]).busy:
        await asyncio.sleep(0.02)
    if path is None:
        await run(ctx, served, [PrefixEviction(served.model, slot.tokens, slot.scales)])
        served.slots.fill(ctx.caller, id_slot, [])
        return Json({"id_slot": id_slot, "n_erased": len(slot.tokens)})
    try:
        if action == "save":
            size = await _save(ctx, served, slot, path)
            counts = {"n_saved": len(slot.tokens), "n_written": size}
        else:
            tokens, size = await _restore(ctx, served, path)
            served.slots.fill(ctx.caller, id_slot, tokens)
            counts = {"n_restored": len(tokens), "n_read": size}
    except StateError as error:  # Where the folder is, is no business of the client's.
        raise StateError(str(error).replace(str(path), body.filename)) from None
    timings = {f"{action}_ms": 1e3 * (time.perf_counter() - started)}
    return Json({"id_slot": id_slot, "filename": body.filename, **counts, "timings": timings})


def is_set(switch: str) -> bool:
    return switch.lower() not in ("", "0", "false")


def _describe(served: ServedModel, number: int, slot: Slot) -> dict[str, Any]:
    request, busy, usage = slot.request(), slot.busy, slot.so_far
    decoded, limit = usage.completion_tokens, slot.settings.get("max_tokens", -1)
    done = min(usage.prompt_tokens, request.computed) if busy and request else usage.prompt_tokens
    left = -1 if limit < 0 else max(0, limit - decoded) if busy else 0
    described: dict[str, Any] = {
        "id": number,
        "n_ctx": served.context,
        "speculative": served.batch_scheduler.speculator is not None,
        "is_processing": busy,
        "state": "processing" if busy else "idle",
        "n_tokens": len(slot.tokens),
        "n_prompt_tokens": usage.prompt_tokens,
        "n_prompt_tokens_cache": usage.cached_tokens,
        "n_prompt_tokens_processed": max(0, done - usage.cached_tokens),
        "n_decoded": decoded,
        "next_token": [{"has_next_token": busy, "n_remain": left, "n_decoded": decoded}],
    }
    return described | ({"id_task": slot.task, "params": slot.settings} if slot.settings else {})


def _path(ctx: RequestContext, name: str) -> Path:
    """The path of a saved slot, in its API key's own folder."""
    if (root := ctx.server.options.slot_save_path) is None:
        raise UnsupportedError("This server saves no slots. Start it with --slot-save-path.")
    folder = Path(root).resolve() / ctx.caller
    if not 0 < len(name.encode()) <= 200 or _BAD_NAME.search(name) or (folder / name).is_symlink():
        raise InputError(
            f"The filename {name!r:.80} cannot be used. Give a plain name, with no folder."
        )
    return folder / name


async def _save(ctx: RequestContext, served: ServedModel, slot: Slot, path: Path) -> int:
    request = StateTransfer(served.model, slot.tokens, None, slot.scales, slot.image_spans)
    await run(ctx, served, [request])

    def write() -> int:
        assert request.snapshot
        state = pack_state(served.model.identity(request.scales), slot.tokens, request.snapshot)
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise StateError(f"{path} cannot be written: {error.strerror}.") from None
        state.save(path)
        return state.llama_state_size

    return await asyncio.to_thread(write)


async def _restore(ctx: RequestContext, served: ServedModel, path: Path) -> tuple[list[int], int]:
    state = await asyncio.to_thread(State.load, path)
    scales = served.model.runner.scales
    header, memory = await asyncio.to_thread(
        lambda: unpack_state(state, served.model.identity(scales))
    )
    tokens = checked_tokens(served.model, header)
    await run(ctx, served, [StateTransfer(served.model, tokens, memory, scales)])
    return tokens, state.llama_state_size
