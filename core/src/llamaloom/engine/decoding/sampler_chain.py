"""Turns logits into a token, through the sampler stages that plugins provide."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...config.validation import validate
from ...errors import (
    ComputeError,
    ConstraintError,
    InputError,
    LlamaloomWarning,
    PluginError,
    did_you_mean,
)
from ...hookspecs import Candidates, Guide, Sampler, SamplerContext
from ...plugins import Catalog, Plugins
from ..scheduling.time_slice import Resumable, TimeSlice
from .batch_sampler import Choice, Forecast, StandardChain


def sampler_types(plugins: Plugins) -> list[type[Sampler]]:
    return list(named_sampler_types(plugins).values())


def named_sampler_types(plugins: Plugins) -> dict[str, type[Sampler]]:
    """Every usable stage, in the order in which they run. The others are warned of.

    No two share an option: of two that claim one, the later stage is left out.
    """
    catalog = plugins.samplers
    loaded = {}
    for name in catalog.names:
        try:
            loaded[name] = _load(catalog, name)
        except PluginError as error:
            _warn(str(error))

    usable = {}
    owners: dict[str, str] = {}
    for name, stage in sorted(loaded.items(), key=lambda item: item[1].order):
        label = f"{name!r} of {catalog.offers[name][0].distribution}"
        if taken := [option for option in stage.model_fields if option in owners]:
            _warn(
                f"The sampler {label} has the option {taken[0]}, which belongs to the sampler "
                f"{owners[taken[0]]}. Uninstall one of the two."
            )
            continue
        owners.update(dict.fromkeys(stage.model_fields, label))
        usable[name] = stage
    return usable


def configure_samplers(
    plugins: Plugins,
    options: Mapping[str, Any],
    *,
    order: Sequence[str] | None = None,
    others: Iterable[str] = (),
) -> list[Sampler]:
    """The stages with their own options. `others` are what a mistyped one may have meant."""
    stages = named_sampler_types(plugins)
    if not stages:
        raise plugins.samplers.absent("a sampler that works")
    known = [option for stage in stages.values() for option in stage.model_fields]
    for option in options:
        if option not in known:
            raise InputError(
                f"{option!r} is not a sampling option.{did_you_mean(option, [*known, *others])} "
                f"The installed samplers take: {', '.join(known)}."
            )
    samplers = {
        name: validate(stage, {key: options[key] for key in stage.model_fields if key in options})
        for name, stage in stages.items()
    }
    return list(samplers.values()) if order is None else _in_order(samplers, order)


def _in_order(samplers: Mapping[str, Sampler], order: Sequence[str]) -> list[Sampler]:
    """One that always runs, if not named, goes before the first that it usually precedes."""
    names = {alias: name for name, one in samplers.items() for alias in one.aliases}
    names |= {name: name for name in samplers}
    chosen = []
    for given in order:
        if (name := names.get(given) or names.get(given.lower().replace("-", "_"))) is None:
            raise InputError(
                f"There is no sampler {given!r:.40}.{did_you_mean(given, samplers)} "
                f"There are: {', '.join(samplers)}."
            )
        chosen.append(name)
    for name, sampler in samplers.items():
        if name in chosen:
            continue
        if sampler.always:
            later = (at for at, other in enumerate(chosen) if samplers[other].order > sampler.order)
            chosen.insert(next(later, len(chosen)), name)
        elif changed := sampler.model_dump(exclude_defaults=True):
            message = f"{', '.join(changed)}: no effect, because `samplers` leaves out {name}."
            warnings.warn(message, LlamaloomWarning, stacklevel=3)
    return [samplers[name] for name in chosen]


class SamplerChain:
    """The sampler stages of one request. Of the candidates that they leave, the likeliest wins."""

    def __init__(self, samplers: Sequence[Sampler], context: SamplerContext) -> None:
        replaced = [orders for sampler in samplers if (orders := sampler.replaces())]
        started = [
            (sampler, stage)
            for sampler in samplers
            if not any(sampler.order in orders for orders in replaced)
            and (stage := sampler.start(context)) is not None
        ]
        self._stages = [(type(sampler).__name__, stage) for sampler, stage in started]
        self.drawn_from = Candidates(np.empty(0, np.intp), np.empty(0, np.float32))
        """What the stages left to chance in the latest choice."""
        running = [sampler for sampler, _ in started]
        self.likeliest_needed = _likeliest_needed(running, context)
        """The choice is the same among this many of the likeliest tokens, or None."""
        self._standard = StandardChain.of(sampler.standard(context) for sampler in running)
        self._random = context.random
        # A forecast's number comes from a copy of the generator, which stays one draw ahead of it.
        self._scout: np.random.Generator | None = None
        self._forecast: Forecast | None = None
        self._guides = [stage for _, stage in started if isinstance(stage, Guide)]
        self.can_force = len(self._guides) == 1
        self.constrained = any(guide.holds_answer for guide in self._guides)
        for after, (_, stage) in enumerate(started, 1):
            if isinstance(stage, Guide):
                stage.needed = _likeliest_needed(running[after:], context)
        if not self._guides and context.frame and context.frame.needed:
            raise PluginError(
                "No sampler holds tool calls to their grammar. Install llamaloom-samplers."
            )

    def forecast(self) -> Forecast | None:
        """What predicts the next choice, if all stages are standard. It draws no random number."""
        if self._forecast is None and self._standard is not None:
            self._scout = self._scout or copy.deepcopy(self._random)
            self._scout.bit_generator.state = self._random.bit_generator.state
            self._forecast = Forecast(self._standard, self._scout.random())
        return self._forecast

    def adopt(self, choice: Choice) -> int:
        """Take a choice that was made from the latest `forecast`, in place of `choose`."""
        if choice.draws:
            assert self._forecast and self._scout
            self._random.random()
            self._forecast = Forecast(self._forecast.chain, self._scout.random())
        return choice.token

    def forced(self, time: TimeSlice) -> Resumable[list[int]]:
        """The tokens that would be chosen next whatever their logits, as far as that is known."""
        if not self.can_force:
            return []
        while not self._guides[0].ready(time.left):
            yield
        return self._guides[0].forced()

    def __call__(self, logits: NDArray[np.float32], ids: NDArray[np.intp] | None = None) -> int:
        """Choose a token, however long that takes."""
        choosing = self.choose(logits, ids, TimeSlice())
        try:
            while True:
                next(choosing)
        except StopIteration as chosen:
            return int(chosen.value)

    def choose(
        self, logits: NDArray[np.float32], ids: NDArray[np.intp] | None, time: TimeSlice
    ) -> Resumable[int]:
        """Choose a token, in time slices. `ids` are the logits' tokens, ascending, if not all."""
        self._forecast = None
        # One pass finds all three faults, because argmax takes a NaN for the largest value.
        largest = logits.item(logits.argmax())
        if not math.isfinite(largest):
            fault = "are all -inf" if largest < 0 else f"hold {'+inf' if largest > 0 else 'NaN'}"
            raise ComputeError(
                f"The model's logits {fault}, so no token can be chosen. Its weights may be "
                "damaged or may overflow: download it again, or try another quantization."
            )
        candidates = Candidates(_all_tokens(len(logits)) if ids is None else ids, logits)
        self.drawn_from, unguided = candidates, len(self._guides)
        for name, stage in self._stages:
            if not time.left:
                yield
            if unguided and isinstance(stage, Guide):
                unguided -= 1
                while not stage.ready(time.left, candidates):
                    yield
            self.drawn_from, candidates = candidates, stage(candidates)
            if len(candidates.ids) == 1 and not unguided:
                if stage is not self._stages[-1][1]:
                    self.drawn_from = candidates
                break
            if len(candidates.ids) == 0:
                raise ConstraintError(
                    f"The sampler {name} left no token to choose. Relax its options."
                )
        return int(candidates.ids.item(0 if candidates.ranked else candidates.logits.argmax()))


def _likeliest_needed(samplers: Sequence[Sampler], context: SamplerContext) -> int | None:
    spare = 0
    for sampler in samplers:
        if (lowered := sampler.most_lowered(context)) is None:
            needed = sampler.likeliest_needed()
            return None if needed is None else needed + spare
        spare += lowered
    return 1 + spare


@functools.lru_cache(maxsize=4)
def _all_tokens(count: int) -> NDArray[np.intp]:
    ids = np.arange(count, dtype=np.intp)
    ids.flags.writeable = False
    return ids


def _load(catalog: Catalog[Sampler], name: str) -> type[Sampler]:
    """A stage, checked now for the faults that would otherwise fail every generation."""
    stage = catalog.load(name)
    try:
        if inspect.isabstract(stage) or not isinstance(getattr(stage, "order", None), int):
            raise TypeError(f"{stage.__name__} needs an integer `order` and a `start` method")
        stage.model_rebuild()
        for option, field in stage.model_fields.items():
            if field.is_required():
                raise TypeError(f"its option {option} has no default")
    except Exception as error:
        raise catalog.broken(name, error) from error
    return stage


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} Sampling goes on without it.", LlamaloomWarning, stacklevel=4)
