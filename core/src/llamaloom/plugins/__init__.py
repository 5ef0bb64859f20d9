"""Finds the installed plugins, and imports their classes when a model needs them."""

import functools
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import importlib_metadata
import pluggy

from .. import hookspecs, nn
from ..errors import PluginError, did_you_mean, nearest_name
from ..hookspecs import Spec

GROUP = "llamaloom"
_TUTORIAL = "Install a plugin for it, or write one short module: see llamaloom's docs/new-model.md."
_T = TypeVar("_T")


@dataclass(frozen=True)
class PluginEntry:
    """One thing that a plugin provides, with the distribution that it comes from."""

    spec: Spec
    distribution: str


@dataclass(frozen=True)
class PluginFailure:
    """An entry point that could not be imported or asked."""

    entry_point: str
    distribution: str
    reason: str

    def __str__(self) -> str:
        return f"The plugin {self.entry_point!r} of {self.distribution} is broken: {self.reason}."


def unknown_family(problem: str, name: str, known: Iterable[str], listing: str) -> str:
    """Three lines: the `problem`, the nearest name and the command that lists all, and help."""
    nearest = nearest_name(name, known, cutoff=0)
    closest = "" if nearest is None else f"The nearest name is {nearest!r}. "
    return f"{problem}\n{closest}`llamaloom {listing}` lists all.\n{_TUTORIAL}"


class Catalog(Generic[_T]):
    """The installed plugins of one kind, such as architectures, by name."""

    def __init__(
        self, kind: str, base: type[_T], usual: str, failures: list[PluginFailure]
    ) -> None:
        self.kind = kind
        self.offers: dict[str, list[PluginEntry]] = {}
        self._base = base
        self._usual = usual
        self._failures = failures
        self.pinned: Collection[str] = ()
        """The distributions that win a clash."""

    @property
    def names(self) -> list[str]:
        return sorted(self.offers)

    @property
    def suspects(self) -> str:
        """The broken plugins, for the end of a message that says what is absent."""
        return "".join(f" {failure}" for failure in self._failures)

    def load(self, name: str) -> type[_T]:
        offers = self.offers.get(name)
        if not offers:
            raise self.absent(f"the {self.kind} {name!r}", hint=did_you_mean(name, self.offers))
        if len(offers) > 1:
            raise self._clash(f"The {self.kind} {name!r}", [one.distribution for one in offers])
        try:
            found = pkgutil.resolve_name(offers[0].spec.target)
            if not (isinstance(found, type) and issubclass(found, self._base)):
                raise TypeError(f"{offers[0].spec.target} is not a {self._base.__name__} subclass")
        except (Exception, SystemExit) as error:
            raise self.broken(name, error) from error
        return found

    def usable(self, problems: list[str]) -> Iterator[tuple[str, type[_T]]]:
        """Each name that loads, with its class. Why the others do not is added to `problems`."""
        for name in self.names:
            try:
                yield name, self.load(name)
            except PluginError as error:
                problems.append(str(error))

    def choose(self, names: Sequence[str], what: str) -> str:
        """The first of the plugins that claim `what`. Among distributions, a pin must decide."""
        origins = {name: self.offers[name][0].distribution for name in names}
        names = [name for name in names if origins[name] in self.pinned] or names
        if len({origins[name] for name in names}) > 1:
            raise self._clash(what, [f"{name!r} of {origins[name]}" for name in names])
        return names[0]

    def absent(self, what: str, *, hint: str = "") -> PluginError:
        """The error for something that no plugin provides."""
        if self.offers:
            remedy = f"Installed: {', '.join(self.names)}.{hint} Install a plugin that provides it."
        else:
            remedy = f"No {self.kind} is installed at all. Install {self._usual}."
        return PluginError(f"No installed plugin provides {what}. {remedy}{self.suspects}")

    def broken(self, name: str, error: BaseException) -> PluginError:
        """The error for a plugin whose own code failed."""
        return PluginError(
            f"The {self.kind} {name!r} of {self.offers[name][0].distribution} is broken: "
            f"{_reason(error)}. Reinstall, upgrade or remove that distribution."
        )

    def _clash(self, what: str, rivals: Sequence[str]) -> PluginError:
        pin = "" if self._base is hookspecs.Command else ", or pin one (--plugin)"
        return PluginError(
            f"{what} is provided more than once, by {' and '.join(rivals)}. "
            f"Uninstall all but one{pin}."
        )


class Plugins:
    """The plugin registry: a catalog of each kind. A broken plugin does not stop the others."""

    def __init__(self, entry_points: Iterable[importlib_metadata.EntryPoint]) -> None:
        self.failures: list[PluginFailure] = []
        self._catalogs: list[Catalog[Any]] = []
        self.versions: dict[str, str] = {}
        """The installed version of each pinned distribution."""
        add = self._catalog
        self.backends = add("backend", hookspecs.Backend, "backend-cpu")
        self.architectures = add("architecture", nn.Model, "architectures")
        self.tokenizers = add("tokenizer", hookspecs.Tokenizer, "tokenizers")
        self.tokenizer_converters = add(
            "tokenizer converter", hookspecs.TokenizerConverter, "tokenizers"
        )
        self.quant_rules = add("quant rule", hookspecs.QuantRules)
        self.samplers = add("sampler", hookspecs.Sampler, "samplers")
        self.drafters = add("drafter", hookspecs.Drafter, "core")
        self.chat_formats = add("chat format", hookspecs.ChatFormat, "architectures")
        self.chat_templates = add("chat template", hookspecs.NamedTemplate)
        self.steps = add("step", hookspecs.Step, "core")
        self.commands = add("command", hookspecs.Command)
        self.routes = add("route", hookspecs.Route)
        self._entry_points = list(entry_points)
        for entry_point in self._entry_points:
            try:
                offered = self._ask(entry_point)
            except (Exception, SystemExit) as error:
                self.failures.append(
                    PluginFailure(entry_point.name, _origin(entry_point), _reason(error))
                )
                continue
            for offers, spec in offered:
                offers.setdefault(spec.name, []).append(PluginEntry(spec, _origin(entry_point)))

    @functools.cached_property
    def releases(self) -> list[tuple[str, str]]:
        """The name and version of each distribution that has a plugin. Core is one."""
        return sorted({(e.dist.name, e.dist.version) for e in self._entry_points if e.dist})

    def pinned(self, pins: Sequence[str]) -> "Plugins":
        """The registry in which pinned distributions win name clashes. Pins are as for pip."""
        if not pins:
            return self
        from .pins import pinned_distributions

        chosen = pinned_distributions(pins, self._entry_points)
        narrowed = Plugins(self._entry_points)
        if broken := [one for one in narrowed.failures if one.distribution in chosen]:
            raise PluginError(str(broken[0]))
        narrowed.versions = chosen
        for catalog in narrowed._catalogs:
            catalog.pinned = chosen
            for offers in catalog.offers.values():
                offers[:] = [one for one in offers if one.distribution in chosen] or offers
        return narrowed

    def conversion_pins(self) -> tuple[str, ...]:
        """The pins that can change a converted file, each with its installed version."""
        catalogs = self.architectures, self.tokenizer_converters, self.quant_rules
        offers = (one for catalog in catalogs for named in catalog.offers.values() for one in named)
        names = self.versions.keys() & {offer.distribution for offer in offers}
        return tuple(f"{name}=={self.versions[name]}" for name in sorted(names))

    def tokenizer_files(self) -> set[str]:
        """The files of a checkpoint that the tokenizer converters read."""
        return {file for _, one in self.tokenizer_converters.usable([]) for file in one.files}

    def _catalog(self, kind: str, base: Callable[..., _T], usual: str = "") -> Catalog[_T]:
        """`usual` is the distribution of ours that has this kind, without `llamaloom-`."""
        remedy = f"llamaloom-{usual}" if usual else "a plugin for it"
        self._catalogs.append(Catalog(kind, cast(type, base), remedy, self.failures))
        return self._catalogs[-1]

    def _ask(
        self, entry_point: importlib_metadata.EntryPoint
    ) -> list[tuple[dict[str, list[PluginEntry]], Spec]]:
        # A manager for each plugin tells whose answer, and whose exception, is whose.
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(hookspecs)
        plugin = entry_point.load()
        stated = getattr(plugin, "LLAMALOOM_CONTRACT", 1)
        if stated not in range(1, hookspecs.CONTRACT + 1):
            raise PluginError(
                f"it needs version {stated!r} of the plugin contract, and this llamaloom has "
                f"{hookspecs.CONTRACT}. Upgrade llamaloom"
            )
        manager.register(plugin)
        manager.check_pending()
        offered = []
        for catalog in self._catalogs:
            for answer in getattr(manager.hook, f"llamaloom_{catalog.kind.replace(' ', '_')}s")():
                for spec in answer:
                    if not isinstance(spec, Spec) or not isinstance(spec.name, str):
                        raise TypeError(f"its {catalog.kind} hook gave {spec!r}, not a named Spec")
                    offered.append((catalog.offers, spec))
        return offered


@functools.cache
def installed_plugins() -> Plugins:
    return Plugins(importlib_metadata.entry_points(group=GROUP))


def _origin(entry_point: importlib_metadata.EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")
