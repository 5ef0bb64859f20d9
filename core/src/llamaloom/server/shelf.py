"""The models on offer, of which as many are loaded as the budget allows."""

import asyncio
import contextlib
import contextvars
import gc
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..api.offers import Offer
from ..config import host
from ..config.engine import EngineOptions
from ..errors import InputError, LlamaloomError, did_you_mean
from .failures import Refusal, log
from .served import Served, fit

_T = TypeVar("_T")


@dataclass(eq=False)
class Place:
    offer: Offer
    served: Served | None = None
    size: int = 0
    users: int = 0
    """The requests that have `served`."""
    requests: int = 0
    """Those that have work for it, loaded or not."""
    last_used: float = 0
    leaving: "asyncio.Task[None] | None" = None
    """It takes no new users, and is closed when the last has gone."""
    loading: "asyncio.Task[None] | None" = None

    @property
    def status(self) -> str:
        return "loaded" if self.served else "loading" if self.loading else "unloaded"


class Shelf:
    """Only the event loop uses it. With no `budget` it has one model, which takes what it wants."""

    def __init__(self, offers: Sequence[Offer], *, budget: float | None, most: int = 0) -> None:
        self.places = [Place(offer) for offer in offers]
        self.starting = len(offers) == 1
        """Whether it is making its first load, which requests do not wait for."""
        self.on_load: Callable[[Served], None] = lambda _: None
        self._budget, self._most = budget, most or math.inf
        self._holding: list[Place] = []  # With those that are no longer on offer.
        self._swapping, self._returned = asyncio.Lock(), asyncio.Event()

    @property
    def loaded(self) -> list[Served]:
        return [place.served for place in self._holding if place.served]

    @property
    def awaiting_loads(self) -> int:
        return sum(place.requests for place in self.places if not place.served)

    async def start(self) -> None:
        if self.starting:
            await self._load(self.places[0])
            self.starting = False

    def find(self, name: str | None) -> Place:
        """A lone model answers to any name, and of several, the first to none."""
        if len(self.places) == 1 or not name:
            return self.places[0]
        known = {own: place for place in self.places for own in place.offer.names}
        if name not in known:
            hint = did_you_mean(name[:200], known)
            message = f"There is no model {name!r:.80}.{hint} See /v1/models."
            raise Refusal(404, message, code="model_not_found", param="model")
        return known[name]

    async def borrow(
        self, name: str | None, until: contextlib.ExitStack, *, working: bool
    ) -> Served:
        if self.starting:
            raise Refusal(503, "Loading model")
        place = self.find(name)
        if working:
            load = place.offer.load
            if place.requests >= load.n_parallel + load.max_queue:
                raise Refusal(503, f"The queue is full, with {place.requests} requests. Try again.")
            place.requests += 1
            until.callback(self._return, place, requests=1)
        while not place.served or place.leaving:
            if place not in self.places:  # The file was read again meanwhile.
                return await self.borrow(name, until, working=working)
            if place.leaving:
                await asyncio.shield(place.leaving)
                continue
            if not place.loading:
                # Others may be waiting for it too, so it outlives this request and its context.
                place.loading = contextvars.Context().run(asyncio.create_task, self._load(place))
                place.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
            try:
                await asyncio.shield(place.loading)
            except LlamaloomError as error:
                raise Refusal(503, f"{place.offer.name} cannot be loaded. {error}") from None
        place.users += 1
        until.callback(self._return, place, users=1)
        return place.served

    async def unload(self, place: Place) -> None:
        """Its requests finish first."""
        if place.loading:
            await asyncio.wait([place.loading])
        await self._release(place)

    async def replace(self, offers: Sequence[Offer]) -> None:
        """Models whose offers have not changed stay as they are."""
        before = self.places
        self.places = [next((p for p in before if p.offer == o), Place(o)) for o in offers]
        await asyncio.gather(*(self.unload(place) for place in before if place not in self.places))

    def close(self) -> None:
        for served in self.loaded:
            served.close()

    def _return(self, place: Place, *, users: int = 0, requests: int = 0) -> None:
        place.users, place.requests = place.users - users, place.requests - requests
        place.last_used = time.monotonic()
        self._returned.set()

    async def _load(self, place: Place) -> None:
        offer = place.offer
        try:
            path, load = await _in_background(offer.fetch)  # It holds up no other model.
            async with self._swapping:
                if place.served or place not in self.places:
                    return
                load = await self._make_room(place, path, load)
                started = time.perf_counter()
                place.served = served = await _in_background(lambda: Served(offer, path, load))
                self._holding.append(place)
                self.on_load(served)
                log.info(
                    "loaded %s in %.2f s: %s on %s, %d threads, context %d, %d slots",
                    *(offer.name, time.perf_counter() - started, served.plan.architecture),
                    *(
                        served.plan.where(),
                        served.plan.threads,
                        served.context,
                        served.plan.parallel,
                    ),
                )
        except LlamaloomError as error:
            if not self.starting:
                log.error("%s cannot be loaded. %s", offer.name, error)
            raise
        finally:
            place.loading = None

    async def _make_room(self, place: Place, path: Path, asked: EngineOptions) -> EngineOptions:
        if (budget := self._budget) is None:
            return asked
        load, place.size = await _in_background(lambda: fit(path, asked, budget))
        if place.size > budget:
            raise InputError(
                f"It needs {place.size / 2**20:,.0f} MiB, and the budget is {budget / 2**20:,.0f}. "
                "Lower its n_ctx, or raise models_memory."
            )
        held = self._holding
        while len(held) >= self._most or sum(one.size for one in held) + place.size > budget:
            await self._release(min(held, key=lambda p: (p.users > 0, not p.leaving, p.last_used)))
        return load

    async def _release(self, place: Place) -> None:
        if place.served and not place.leaving:
            place.leaving = asyncio.create_task(self._close(place))
        if place.leaving:
            await asyncio.shield(place.leaving)

    async def _close(self, place: Place) -> None:
        while place.users:
            self._returned.clear()
            await self._returned.wait()
        served, place.served = place.served, None
        assert served
        try:
            await _in_background(served.close)
        finally:
            self._holding.remove(place)
            place.leaving = None
        log.info("unloaded %s", served.name)
        del served
        gc.collect()  # Its vocabulary and graphs are in cycles.


def memory_budget(mebibytes: int) -> float:
    return mebibytes << 20 or 0.9 * (host.available_memory() or math.inf)


async def _in_background(work: Callable[[], _T]) -> _T:
    """On a thread that the process does not wait for, since a download cannot be interrupted."""
    result: Future[_T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, name="llamaloom-load", daemon=True).start()
    return await asyncio.wrap_future(result)
