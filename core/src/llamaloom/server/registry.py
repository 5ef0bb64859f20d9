"""The model registry, which loads the served models on demand within a memory budget."""

import asyncio
import contextlib
import contextvars
import gc
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..api.capabilities import Capability, capabilities_of
from ..api.model_spec import ModelSpec
from ..config.engine import EngineOptions
from ..engine.requests.base import RequestGroup
from ..errors import InputError, LlamaloomError, did_you_mean
from ..system import host
from .cached_specs import CachedSpecs
from .http.errors import HTTPError, log
from .served_model import ServedModel, fit

_T = TypeVar("_T")
STALL_SECONDS = 1
"""A stream whose reader has let its buffers fill for this long does not keep a model loaded."""
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class ModelLease:
    """One request's hold on a model, which keeps that from being unloaded."""

    group: RequestGroup | None = None
    """The engine's requests, if the response is streamed."""
    sending_since: float = math.inf
    """When it began to wait for its client to read."""

    @property
    def lapsed(self) -> bool:
        """Whether its answer is complete and only has to be sent, or its reader has stalled."""
        complete = self.group is not None and not self.group.left
        return complete or time.monotonic() - self.sending_since > STALL_SECONDS


@dataclass(eq=False)
class ModelEntry:
    """One registered model, loaded or not, with its leases and its pending load or unload."""

    spec: ModelSpec
    served: ServedModel | None = None
    size: int = 0
    leases: set[ModelLease] = field(default_factory=set)
    requests: Counter[str] = field(default_factory=Counter)
    """The number of running and queued requests, by API key."""
    last_used: float = 0
    unloading: "asyncio.Task[None] | None" = None
    """The task that closes the model once no request needs it."""
    closing: bool = False
    """Whether it is being unloaded, and takes no new requests."""
    loading: "asyncio.Task[None] | None" = None
    evicted_for: "asyncio.Task[None] | None" = None
    """The load that needs its memory, and must end before it comes back."""
    failure: LlamaloomError | None = None
    """Why it stopped working, until it has been loaded again."""
    capabilities: frozenset[Capability] | None = None
    inspecting: "asyncio.Task[None] | None" = None
    """The task that finds the capabilities, for all the requests that wait for them."""
    scales: tuple[float, ...] | None = None
    """The adapters' default scales as clients left them, for its next load."""
    keep_alive: float = math.inf
    """The seconds that it may be idle before it is unloaded."""
    expiry: asyncio.TimerHandle | None = None

    @property
    def expires_at(self) -> float | None:
        """The time at which it is unloaded, if it is loaded and no further request comes."""
        if not self.served or self.keep_alive == math.inf:
            return None
        idle = 0 if self.leases else time.monotonic() - self.last_used
        return time.time() - idle + self.keep_alive

    @property
    def in_use(self) -> bool:
        return not all(lease.lapsed for lease in self.leases)

    @property
    def status(self) -> str:
        return "loaded" if self.served else "loading" if self.loading else "unloaded"


class ModelRegistry:
    """Loads and evicts models, on the event loop. With no `budget` it has one, of any size.

    A model is unloaded after `idle` seconds without a request, unless that is negative.
    """

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        *,
        budget: float | None,
        most: int = 0,
        idle: float = -1,
        cache: CachedSpecs | None = None,
    ) -> None:
        self.entries = [ModelEntry(spec) for spec in specs]
        self._cache, self._idle = cache, idle
        self.starting = self._lone
        """Whether it is making its first load, which requests do not wait for."""
        self.on_load: Callable[[ServedModel], None] = lambda _: None
        self._budget, self._most = budget, most or math.inf
        self._resident: list[ModelEntry] = []  # With those that were unregistered.
        self._swapping = asyncio.Lock()  # Held while a model is measured or loaded.

    @property
    def offers_cache(self) -> bool:
        return self._cache is not None

    @property
    def _lone(self) -> bool:
        return len(self.entries) == 1 and not self.offers_cache

    @property
    def loaded(self) -> list[ServedModel]:
        return [entry.served for entry in self._resident if entry.served]

    @property
    def awaiting_loads(self) -> int:
        return sum(entry.requests.total() for entry in self.entries if not entry.served)

    async def start(self) -> None:
        if self.starting:
            await self._load(self.entries[0])
            self.starting = False

    def find(self, name: str | None) -> ModelEntry:
        """The model of a name. A lone model answers to any name."""
        if self._cache:
            name = self._cached_name(self._cache, name)
        if self._lone or not name:
            return self.entries[0]
        known = {own: entry for entry in self.entries for own in entry.spec.names}
        name = name if name in known else name.removesuffix(":latest")
        if name not in known:
            hint = did_you_mean(name[:200], known)
            message = f"There is no model {name!r:.80}.{hint} See /v1/models."
            raise HTTPError(404, message, code="model_not_found", param="model")
        return known[name]

    def refresh(self) -> None:
        """Read the cache again, if that is what is offered."""
        if self._cache:
            for entry in self._register(self._cache.read()):
                self._start_unloading(entry)

    def keep_alive(self, entry: ModelEntry, seconds: float) -> None:
        """Set how long a loaded model may be idle, until it is unloaded. Negative is for ever."""
        entry.keep_alive = math.inf if seconds < 0 else seconds
        self._mark_used(entry)

    async def name_for(self, need: Capability) -> str:
        """The first model that is made for a task, or else the first that generates."""
        for wanted in need, "generate":
            for entry in self.entries:
                if entry.capabilities is None:
                    entry.inspecting = entry.inspecting or asyncio.create_task(_inspect(entry))
                    await asyncio.shield(entry.inspecting)
                if wanted in (entry.capabilities or ()):
                    return entry.spec.name
        return self.find(None).spec.name

    async def borrow(
        self, name: str | None, lease: ModelLease, until: contextlib.ExitStack, caller: str | None
    ) -> ServedModel:
        """Lease a model, and load it if need be. The request counts against a `caller`'s queue."""
        if self.starting:
            raise HTTPError(503, "Loading model")
        entry = self.find(name)
        if caller is not None:
            load, count = entry.spec.load, entry.requests[caller]
            if count >= load.n_parallel + load.max_queue:
                raise HTTPError(503, f"The queue is full, with {count} requests. Try again.")
            entry.requests[caller] += 1
            until.callback(entry.requests.subtract, [caller])
        until.callback(self._return, entry, lease)
        self._retire_if_broken(entry)
        while entry.unloading and entry.closing:
            await asyncio.shield(entry.unloading)
        entry.leases.add(lease)
        while not entry.served:
            if entry not in self.entries:  # The file was read again meanwhile.
                return await self.borrow(name, lease, until, caller)
            try:
                await asyncio.shield(self._start_loading(entry))
            except LlamaloomError as error:
                raise HTTPError(503, f"{entry.spec.name} cannot be loaded. {error}") from None
        return entry.served

    def recover(self) -> LlamaloomError | None:
        """Start to mend models that have failed, and return why the server cannot work now."""
        for entry in self.entries:
            self._retire_if_broken(entry)
        if self._lone and (failure := self.entries[0].failure):
            self._start_loading(self.entries[0])
            return failure
        for served in self.loaded:
            served.retry_after_fault()
        return None

    async def unload(self, entry: ModelEntry) -> None:
        """Unload a model, once its requests have finished."""
        if entry.loading:
            await asyncio.wait([entry.loading])
        await self._release(entry)

    async def replace(self, specs: Sequence[ModelSpec]) -> None:
        """Replace the registered models. Those whose specs are unchanged stay loaded."""
        await asyncio.gather(*map(self.unload, self._register(specs)))

    def close(self) -> None:
        for served in self.loaded:
            served.close()

    def _register(self, specs: Sequence[ModelSpec]) -> list[ModelEntry]:
        """Return the entries that are dropped."""
        before = self.entries
        self.entries = [next((p for p in before if p.spec == o), ModelEntry(o)) for o in specs]
        return [entry for entry in before if entry not in self.entries]

    def _cached_name(self, cache: CachedSpecs, name: str | None) -> str | None:
        """Other processes pull and remove models, so only a loaded one is known to be there."""
        with contextlib.suppress(LlamaloomError):
            full = cache.full_name(name or "")
            if any(entry.served and entry.spec.name == full for entry in self.entries):
                return full
        self.refresh()
        try:
            if not self.entries:
                raise InputError("The cache has no model. Get one with `llamaloom pull`.")
            return name and cache.full_name(name)
        except LlamaloomError as error:
            raise HTTPError(404, str(error), code="model_not_found", param="model") from None

    def _return(self, entry: ModelEntry, lease: ModelLease) -> None:
        entry.leases.discard(lease)
        self._mark_used(entry)

    def _mark_used(self, entry: ModelEntry) -> None:
        def expire() -> None:
            if not entry.leases:  # Or else the last of them to end starts the time again.
                self._start_unloading(entry)

        entry.last_used = time.monotonic()
        if entry.expiry:
            entry.expiry.cancel()
        if entry.served and entry.keep_alive < math.inf:
            later = asyncio.get_running_loop().call_later
            entry.expiry = later(entry.keep_alive, expire, context=contextvars.Context())

    def _retire_if_broken(self, entry: ModelEntry) -> None:
        """A model whose RPC worker was lost or whose file has changed must be loaded again."""
        if entry.served and not entry.closing:
            try:
                entry.served.model.runner.check_usable()
            except LlamaloomError as error:
                log.error("%s is being unloaded. %s", entry.spec.name, error)
                entry.failure, entry.closing, entry.capabilities = error, True, None
                self._start_unloading(entry)

    def _start_loading(self, entry: ModelEntry) -> "asyncio.Task[None]":
        if not entry.loading:
            # Others may be waiting for it too, so it outlives this request and its context.
            entry.loading = contextvars.Context().run(asyncio.create_task, self._load(entry))
            entry.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return entry.loading

    async def _load(self, entry: ModelEntry) -> None:
        spec = entry.spec
        try:
            for before in filter(None, (entry.unloading, entry.evicted_for)):
                await asyncio.wait([before])
            path, load = await in_background(spec.fetch)  # It holds up no other model.
            load = await self._fit(entry, path, load)
            while entry in self.entries:
                async with self._swapping:
                    if not (victim := self._eviction_victim(entry)):
                        return await self._open(entry, path, load)
                victim.evicted_for = asyncio.current_task()
                await self._release(victim)
        except LlamaloomError as error:
            if not self.starting and str(error) != str(entry.failure):
                log.error("%s cannot be loaded. %s", spec.name, error)
            entry.failure = entry.failure and error
            raise
        finally:
            entry.loading = entry.evicted_for = None

    async def _fit(self, entry: ModelEntry, path: Path, asked: EngineOptions) -> EngineOptions:
        if (budget := self._budget) is None:
            return asked
        async with self._swapping:
            load, entry.size = await in_background(lambda: fit(path, asked, budget))
        if entry.size > budget:
            raise InputError(
                f"It needs {entry.size / 2**20:,.0f} MiB, and the budget is {budget / 2**20:,.0f}. "
                "Lower its n_ctx, or raise models_memory."
            )
        return load

    def _eviction_victim(self, entry: ModelEntry) -> ModelEntry | None:
        """The model to unload next, unless there is room for this one."""
        held, budget = self._resident, self._budget or math.inf
        if len(held) < self._most and sum(one.size for one in held) + entry.size <= budget:
            return None
        return min(held, key=lambda one: (one.in_use, not one.unloading, one.last_used))

    async def _open(self, entry: ModelEntry, path: Path, load: EngineOptions) -> None:
        started = time.perf_counter()
        entry.served = served = await in_background(lambda: ServedModel(entry.spec, path, load))
        entry.failure = None
        served.model.runner.scales = entry.scales or served.model.runner.scales
        self._resident.append(entry)
        self.keep_alive(entry, self._idle)
        if entry not in self.entries:  # It was dropped while it loaded.
            self._start_unloading(entry)
        self.on_load(served)
        plan = served.plan
        log.info(
            "loaded %s in %.2f s: %s on %s, %d threads, context %d, %d slots",
            *(entry.spec.name, time.perf_counter() - started, plan.model.architecture),
            *(plan.where(), plan.threads.decode, served.context, plan.max_sequences),
        )

    def _start_unloading(self, entry: ModelEntry) -> None:
        if entry.served and not entry.unloading:
            entry.unloading = asyncio.create_task(self._close(entry))

    async def _release(self, entry: ModelEntry) -> None:
        self._start_unloading(entry)
        if entry.unloading:
            await asyncio.shield(entry.unloading)

    async def _close(self, entry: ModelEntry) -> None:
        """New requests may use the model for as long as earlier ones keep it loaded anyway."""
        earlier = set(entry.leases)
        while not all(lease.lapsed for lease in earlier & entry.leases):
            await asyncio.sleep(_POLL_SECONDS)
        entry.closing = True
        while entry.in_use:
            await asyncio.sleep(_POLL_SECONDS)
        served, entry.served = entry.served, None
        assert served
        entry.scales = served.model.runner.scales
        try:
            await in_background(served.close)
        finally:
            self._resident.remove(entry)
            entry.unloading, entry.closing = None, False
        log.info("unloaded %s", served.name)
        del served
        gc.collect()  # Its vocabulary and graphs are in cycles.


def memory_budget(mebibytes: int) -> float:
    return mebibytes << 20 or 0.9 * host.available_memory()


async def _inspect(entry: ModelEntry) -> None:
    try:
        with contextlib.suppress(LlamaloomError):  # It cannot be loaded either.
            entry.capabilities = await in_background(lambda: capabilities_of(entry.spec))
    finally:
        entry.inspecting = None


async def in_background(work: Callable[[], _T]) -> _T:
    """Run on a thread that the process does not wait for, as a download cannot be stopped."""
    result: Future[_T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, name="llamaloom-load", daemon=True).start()
    return await asyncio.wrap_future(result)
