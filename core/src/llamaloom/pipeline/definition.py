"""A file's steps, checked as far as that needs neither a model nor the input."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ..api.model_spec import ModelSpec, checked_sampling, model_spec_of
from ..api.params import Settings, overlaid
from ..config.file import ConfigFile
from ..config.server import ServerOptions
from ..config.validation import check_keys, describe, validate
from ..errors import InputError, LlamaloomError, PluginError, did_you_mean
from ..hookspecs import Step
from ..hookspecs.templates import Expression, Template, find_field
from ..plugins import installed_plugins

SAMPLING_NEEDS = ("chat", "complete")
# A record is seldom seen twice, so the prefix cache need hold little more than the instructions.
_DEFAULTS = {"cache_ram": 256}
_UNQUEUED = {"max_queue": 1 << 30}  # The flow has its own limit.


@dataclass(frozen=True)
class Definition:
    """All that a pipeline is made from. It can be sent to another machine."""

    file: ConfigFile
    options: Settings
    sampling: Settings
    """These two are from flags and variables, and override the file."""


@dataclass(frozen=True)
class Stage:
    """One configured step of a pipeline, with its model's name and its sampling options."""

    where: str
    """For messages."""
    uses: str
    step: Step
    model: str | None
    sampling: Settings

    @property
    def takes_images(self) -> bool:
        """Whether its table has `images`, and so lets records name image files."""
        return bool(getattr(self.step, "images", None))

    def jinja(self) -> Iterator[tuple[str, Template | Expression]]:
        for key, (_, value) in zip(self.step.table_keys(), self.step, strict=True):
            for one in value if isinstance(value, list) else [value]:
                if isinstance(one, Template | Expression):
                    yield key, one


class Pipeline:
    """The validated stages and models of a definition."""

    def __init__(self, definition: Definition) -> None:
        """Validate the definition, and report the mistakes of all its tables together."""
        self.definition = definition
        self.file = file = definition.file
        if not file.steps:
            raise InputError(
                f"{file.name} has no step. `llamaloom pipeline --init` writes a start."
            )
        self._plugins = installed_plugins().pinned(file.plugins)
        self._all_specs: dict[str, ModelSpec] = {}
        self.stages: list[Stage] = []
        problems = []
        for name in file.models:
            try:
                options = {**definition.options, **_UNQUEUED}
                self._all_specs[name] = model_spec_of(
                    file, name, options, definition.sampling, defaults=_DEFAULTS, progress=True
                )
            except LlamaloomError as error:
                problems.append(str(error))
        for index, table in enumerate(file.steps):
            where = f"steps[{index}]" + (f" ({table['name']})" if "name" in table else "")
            try:
                self.stages.append(self._stage(where, table))
            except LlamaloomError as error:
                problems.append(f"{file.name}: {where}: {error}")
        if problems := problems or [f"{file.name}: {one}" for one in self._disorder()]:
            raise InputError("\n".join(problems))
        validate(ServerOptions, file.server)
        self.specs = {s.model: self._all_specs[s.model] for s in self.stages if s.model is not None}
        """Those of the models that a step uses."""
        self.takes_images = any(stage.takes_images for stage in self.stages)
        self.columns = [column for stage in self.stages for column in stage.step.columns()]
        named = {name for stage in self.stages for _, one in stage.jinja() for name in one.names}
        self.fields = sorted(named - set(self.columns))
        """Those that the templates want from the input."""

    def check_fields(self, fields: Collection[str], source: str) -> None:
        """That the input as a whole suits it."""
        known = list(fields)
        for stage in self.stages:
            where = f"{self.file.name}: {stage.where}"
            for key, jinja in stage.jinja():
                for name in sorted(jinja.names):
                    if find_field(name, known) is None and name in jinja.required:
                        raise InputError(
                            f"{where}: {key} reads {name!r}, which {source} does not have."
                            f"{did_you_mean(name, known)} There are: {', '.join(known)!s:.300}."
                        )
            if taken := [column for column in stage.step.columns() if column in fields]:
                raise InputError(f"{where}: {source} has a {taken[0]!r} already. Rename the step.")
            known += stage.step.columns()

    def _stage(self, where: str, given: dict[str, Any]) -> Stage:
        table, catalog = dict(given), self._plugins.steps
        if not isinstance(uses := table.pop("uses", None), str):
            meant = next((f" Is it {k}?" for k in given if did_you_mean(k, ["uses"])), "")
            raise InputError(f"uses is missing.{meant} Give one of: {', '.join(catalog.names)}.")
        try:
            kind = catalog.load(uses)
        except PluginError as error:
            raise InputError(f"uses is {uses!r}. {error}") from None
        shared = ["model"] if kind.needs else []
        shared += ["sampling"] if kind.needs in SAMPLING_NEEDS else []
        if idle := {"model", "sampling"}.intersection(table).difference(shared):
            raise InputError(f"{min(idle)} has no effect on a {uses} step. Leave it out.")
        check_keys(table, [*kind.table_keys(), "uses", *shared])
        model = self._model(table.pop("model", None)) if kind.needs else None
        own = table.pop("sampling", {})
        try:
            step = kind.model_validate(table, context={"folder": self.file.folder})
            columns, added = step.columns(), step.sampling_options()
        except ValidationError as error:
            raise InputError(f"{describe(error)}.") from None
        except Exception as error:
            raise catalog.broken(uses, error) from error
        if not isinstance(own, dict):
            raise InputError("sampling should be a table, as in sampling = { temperature = 0 }.")
        if twice := own.keys() & added.keys():
            raise InputError(f"sampling.{min(twice)} is set by the step itself. Leave it out.")
        if not all(isinstance(column, str) for column in columns):
            raise catalog.broken(uses, TypeError("its columns are not all texts"))
        if kind.needs not in SAMPLING_NEEDS or not (spec := self._all_specs.get(model or "")):
            return Stage(where, uses, step, model, {})
        sampling = overlaid(overlaid(spec.sampling, own | added), self.definition.sampling) | added
        try:
            checked = checked_sampling(installed_plugins().pinned(spec.load.plugins), sampling)
        except InputError as error:
            raise InputError(f"sampling: {error}") from None
        return Stage(where, uses, step, model, checked)

    def _model(self, name: Any) -> str:
        known = list(self.file.models)
        if not known:
            raise InputError("It needs a model. Add a table like [models.chat] with a source.")
        if name is None and len(known) == 1:
            return known[0]
        if name not in known:
            said = "missing." if name is None else f"{name!r}.{did_you_mean(str(name), known)}"
            raise InputError(f"model is {said} The file has: {', '.join(known)}.")
        return str(name)

    def _disorder(self) -> Iterator[str]:
        for index, stage in enumerate(self.stages):
            earlier = {c for one in self.stages[:index] for c in one.step.columns()}
            later = {c for one in self.stages[index:] for c in one.step.columns()} - earlier
            for column in earlier.intersection(stage.step.columns()):
                yield f"{stage.where}: name makes the column {column!r} a second time. Rename it."
            for key, jinja in stage.jinja():
                for name in sorted(jinja.names & later):
                    yield (
                        f"{stage.where}: {key} reads {name!r}, which is the column of this step or "
                        "a later one. Rename that step, or move it up."
                    )
