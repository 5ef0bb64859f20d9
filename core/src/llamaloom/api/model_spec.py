"""A model as a file's table, the environment and flags describe it, before it is loaded."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..config.chat import TemplateOptions
from ..config.engine import EngineOptions
from ..config.environment import options_in_environment
from ..config.file import MODEL_OPTIONS, ConfigFile
from ..config.options import GenerationOptions
from ..config.server import ServingOptions
from ..config.validation import validate
from ..engine.decoding.sampler_chain import configure_samplers, sampler_types
from ..errors import InputError, PluginError, did_you_mean, warn
from ..hub.fetch import find_model, is_repository
from ..hub.local import split_folder
from ..modelfile import ModelFile
from ..plugins import Plugins, installed_plugins
from ..system.text import read_text
from .companions import with_companions
from .params import RequestDefaults, Settings, among, overlaid


@dataclass(frozen=True)
class ModelSpec:
    """A model's source and options, before it is loaded. Equal specs load alike."""

    names: tuple[str, ...]
    source: str
    find: Callable[[], Path] = field(compare=False)
    """Finds the model's file, which may download and convert it."""
    load: EngineOptions
    serving: ServingOptions
    template: str | None
    chatting: Mapping[str, Any]
    sampling: Mapping[str, Any]
    """These two are the defaults of its requests."""
    access: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The options of access to the hub."""

    def fetch(self) -> tuple[Path, EngineOptions]:
        """The model's file, and options that name local files for all else."""
        return self.find(), with_companions(self.load, self.source, **self.access)

    def has_template(self, file: ModelFile) -> bool:
        return bool(self.template or file.metadata.get("tokenizer.chat_template"))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def defaults(self) -> RequestDefaults:
        file, pooling = self.serving.chat_template_file, self.serving.pooling
        return RequestDefaults(self.sampling, self.chatting, self.template, file, pooling)


def sampling_models() -> list[type[BaseModel]]:
    return [GenerationOptions, *sampler_types(installed_plugins())]


def with_environment(options: Settings, sampling: Settings) -> tuple[Settings, Settings]:
    """The options, with environment variables for those that are not given."""
    return (
        overlaid(options_in_environment(MODEL_OPTIONS), options),
        overlaid(options_in_environment(sampling_models()), sampling),
    )


def make_model_spec(
    names: Sequence[str],
    source: str,
    find: Callable[..., Path],
    options: Settings,
    sampling: Settings,
) -> ModelSpec:
    """Everything is checked now, as far as that needs no model. `find` is given the pins."""
    load = validate(EngineOptions, among(EngineOptions.model_fields, options))
    serving = validate(ServingOptions, among(ServingOptions.model_fields, options))
    chatting = validate(TemplateOptions, among(TemplateOptions.model_fields, options))
    plugins, path = installed_plugins().pinned(load.plugins), serving.chat_template_file
    for name in load.backends:
        plugins.backends.load(name)
    if load.tokenizer is not None:
        plugins.tokenizers.load(load.tokenizer)
    return ModelSpec(
        names=tuple(dict.fromkeys(filter(None, (*names, *serving.alias)))) or (source,),
        source=source,
        find=functools.partial(find, plugins=load.plugins),
        load=load,
        serving=serving,
        template=serving.chat_template if path is None else read_text(path),
        chatting=chatting.model_dump(exclude_unset=True),
        sampling=checked_sampling(plugins, sampling),
    )


def checked_sampling(plugins: Plugins, sampling: Settings) -> dict[str, Any]:
    """The same options, as their models read them."""
    given = dict(sampling)
    if not given.get("context_shift") and given.pop("keep", 0):
        warn("keep has no effect without context_shift.")
    own = validate(GenerationOptions, among(GenerationOptions.model_fields, given))
    stages = {name: value for name, value in given.items() if name not in own.model_fields_set}
    others, checked = GenerationOptions.model_fields, own.model_dump(exclude_unset=True)
    for stage in configure_samplers(plugins, stages, order=own.samplers, others=others):
        checked |= stage.model_dump(exclude_unset=True)
    return checked


def model_spec_of(
    file: ConfigFile,
    name: str | None,
    options: Settings,
    sampling: Settings,
    *,
    defaults: Settings | None = None,
    progress: bool = False,
) -> ModelSpec:
    """The model of this name, or the first. `options` and `sampling` replace what the file says."""
    if not file.models:
        raise InputError(f"{file.name} has no model. Add a table like [models.chat] with a source.")
    name = next(iter(file.models)) if name is None else name
    if name not in file.models:
        raise InputError(
            f"{file.name} has no model {name!r:.60}.{did_you_mean(name, file.models)} "
            f"It has: {', '.join(file.models)}."
        )
    table = file.models[name]
    source = str(file.folder / os.path.expanduser(table["source"]))
    try:
        if not (os.path.exists(source) or split_folder(source)[0]):
            if not is_repository(table["source"]):
                raise InputError(f"Its source {source} does not exist.")
            source = table["source"]
        find = functools.partial(find_model, source, progress=progress)
        options = overlaid({**(defaults or {}), **table}, options)
        return make_model_spec([name], source, find, options, overlaid(table["sampling"], sampling))
    except (InputError, PluginError) as error:
        raise InputError(f"{file.name}: models.{name}: {error}") from None


def model_specs_of(
    file: ConfigFile, options: Settings, sampling: Settings, *, defaults: Settings
) -> list[ModelSpec]:
    """All its models, of which it must have one."""
    specs: list[ModelSpec] = []
    for name in file.models or [""]:
        spec = model_spec_of(file, name, options, sampling, defaults=defaults)
        if taken := {*spec.names} & {known for one in specs for known in one.names}:
            raise InputError(
                f"{file.name}: models.{name}: The name {min(taken)!r} is another model's too."
            )
        specs.append(spec)
    return specs
