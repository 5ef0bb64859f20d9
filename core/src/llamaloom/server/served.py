"""A model as the server has it: what it is asked to be, and its engine once it is loaded."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..api.companions import with_companions
from ..api.engine import Engine
from ..chat import Chat
from ..config.chat import TemplateOptions
from ..config.engine import EngineOptions
from ..config.file import ConfigFile
from ..config.host import usable_cpus
from ..config.options import GenerationOptions
from ..config.server import ServingOptions
from ..config.text import read_text
from ..config.validation import validate
from ..engine.jobs import Call, Job
from ..engine.model import LoadedModel
from ..engine.sampling import configure_samplers
from ..errors import InputError, LlamaloomWarning
from ..hub import find_model, is_repository
from ..hub.local import split_folder
from ..modelfile import ModelFile
from ..plugins import installed_plugins
from ..runtime.scheduler import make_plan
from .slots import Slots

MAX_QUEUE = 256
_LEAST_CONTEXT = 2048
_REST_SECONDS, _MOST_RESTS = 0.03, 5


@dataclass(frozen=True)
class Offer:
    """A model that can be loaded. Equal offers load alike."""

    names: tuple[str, ...]
    source: str
    find: Callable[[], Path] = field(compare=False)
    """It may download and convert."""
    load: EngineOptions
    serving: ServingOptions
    template: str | None
    chatting: Mapping[str, Any]
    sampling: Mapping[str, Any]
    """These two are the defaults of its requests."""
    access: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """To the hub."""

    def fetch(self) -> tuple[Path, EngineOptions]:
        """The model's file, and options that name local files for all else."""
        return self.find(), with_companions(self.load, self.source, **self.access)

    @property
    def name(self) -> str:
        return self.names[0]


def make_offer(
    names: Sequence[str],
    source: str,
    find: Callable[[], Path],
    options: Mapping[str, Any],
    sampling: Mapping[str, Any],
) -> Offer:
    """Everything is checked now, as far as that needs no model."""

    def among(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in fields}

    load = validate(
        EngineOptions, {"max_queue": MAX_QUEUE} | among(EngineOptions.model_fields, options)
    )
    serving = validate(ServingOptions, among(ServingOptions.model_fields, options))
    chatting = validate(TemplateOptions, among(TemplateOptions.model_fields, options))
    defaults = dict(sampling)
    if isinstance(defaults.get("stop"), str):
        defaults["stop"] = [defaults["stop"]]
    if not defaults.get("context_shift") and defaults.pop("keep", 0):
        warnings.warn("keep has no effect without context_shift.", LlamaloomWarning, stacklevel=2)
    own = validate(GenerationOptions, among(GenerationOptions.model_fields, defaults))
    stages = {name: value for name, value in defaults.items() if name not in own.model_fields_set}
    others, defaults = GenerationOptions.model_fields, own.model_dump(exclude_unset=True)
    for stage in configure_samplers(installed_plugins(), stages, order=own.samplers, others=others):
        defaults |= stage.model_dump(exclude_unset=True)
    path = serving.chat_template_file
    return Offer(
        names=tuple(dict.fromkeys(filter(None, (*names, *serving.alias)))) or (source,),
        source=source,
        find=find,
        load=load,
        serving=serving,
        template=serving.chat_template if path is None else read_text(path),
        chatting=chatting.model_dump(exclude_unset=True),
        sampling=defaults,
    )


def offers_of(
    file: ConfigFile, options: Mapping[str, Any], sampling: Mapping[str, Any]
) -> list[Offer]:
    """`options` and `sampling` replace what the file says, for every model."""
    offers: list[Offer] = []
    for name, table in file.models.items():
        source = str(file.path.parent / os.path.expanduser(table["source"]))
        try:
            if not (os.path.exists(source) or split_folder(source)[0]):
                if not is_repository(table["source"]):
                    raise InputError(f"Its source {source} does not exist.")
                source = table["source"]
            find = functools.partial(find_model, source)
            offer = make_offer(
                [name], source, find, {**table, **options}, {**table["sampling"], **sampling}
            )
            if taken := {*offer.names} & {known for one in offers for known in one.names}:
                raise InputError(f"The name {min(taken)!r} is another model's too.")
        except InputError as error:
            raise InputError(f"{file.path}: models.{name}: {error}") from None
        offers.append(offer)
    return offers


def fit(path: Path, load: EngineOptions, budget: float) -> tuple[EngineOptions, int]:
    """Options with a pool of a fixed size, and the bytes of the weights and of all that pool.

    Unless the size was given, it is one whole context, halved until it fits.
    """
    files = (load.mmproj, load.draft_model)
    extra = sum(
        os.path.getsize(one) for one in files if isinstance(one, str) and os.path.isfile(one)
    )
    with ModelFile(path, overrides=load.kv_overrides) as file:
        options = load
        while True:
            plan = make_plan(file, installed_plugins(), options, must_fit=False)
            with contextlib.closing(plan.machine):
                size = extra + sum(used.total for used in plan.usage().values())
            if not options.n_ctx:
                n_ctx = plan.context
            elif size > budget and not load.n_ctx and options.n_ctx >= 2 * _LEAST_CONTEXT:
                n_ctx = options.n_ctx // 2
            else:
                return options, size
            options = load.model_copy(update={"n_ctx": n_ctx})


class Served(Engine):
    def __init__(self, offer: Offer, path: Path, load: EngineOptions) -> None:
        super().__init__(path, chat_template=offer.template, **load.model_dump(exclude_unset=True))
        self.offer, self.name, self.path = offer, offer.name, path
        self.model: LoadedModel = self._model
        self.plan, self.batcher = self.model.runner.plan, self.model.worker.batcher
        self.slots = Slots(self.plan.parallel)
        self._crowded = self.plan.threads >= len(usable_cpus()) and not self.plan.uses_gpus
        if offer.template is not None:
            try:
                self.chatting  # noqa: B018  (A template that does not compile fails the load.)
            except BaseException:
                self.close()
                raise

    @property
    def chatting(self) -> Chat:
        return self._chat

    @property
    def generates(self) -> bool:
        return "logits" in self.plan.survey.shapes

    def rest(self) -> float:
        """Seconds between a stream's parts. With no core to spare, each part stalls a step."""
        return _REST_SECONDS * (min(self.batcher.running, _MOST_RESTS) if self._crowded else 1)

    def submit(self, jobs: Sequence[Job], caller: str) -> Call:
        """A caller's jobs share memory with none of another's."""
        for job in jobs:
            job.scope = caller
        return self.model.submit(jobs)
