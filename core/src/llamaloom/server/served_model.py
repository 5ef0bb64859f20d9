"""A loaded model as the server uses it, and the estimate of its memory."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..api.engine import Engine
from ..api.input_processor import InputProcessor
from ..api.model_spec import ModelSpec
from ..config.engine import EngineOptions
from ..engine.model import LoadedModel
from ..engine.planning import plan_model
from ..engine.requests.base import Request, RequestGroup
from ..engine.requests.pooling_request import PoolingRequest
from ..errors import LlamaloomError
from ..modelfile import ModelFile
from ..plugins import installed_plugins
from ..system.host import usable_cpus
from .slots import Slots

_MIN_CONTEXT = 2048
_REST_SECONDS, _MAX_RESTS = 0.03, 5


def fit(path: Path, load: EngineOptions, budget: float) -> tuple[EngineOptions, int]:
    """Options with a KV cache of a fixed size, and the bytes of the weights and that cache.

    Unless the size was given, it is one whole context, halved until it fits.
    """
    files = (load.encoder_path(), load.draft_model)
    extra = sum(
        os.path.getsize(one) for one in files if isinstance(one, str) and os.path.isfile(one)
    )
    with ModelFile(path, overrides=load.kv_overrides, shards=load.shards) as file:
        options, plugins = load, installed_plugins().pinned(load.plugins)
        while True:
            _, machine, plan = plan_model(file, plugins, options, must_fit=False)
            machine.close()
            size = extra + sum(used.total for used in plan.usage().values())
            if not options.n_ctx:
                n_ctx = plan.context
            elif size > budget and not load.n_ctx and options.n_ctx >= 2 * _MIN_CONTEXT:
                n_ctx = options.n_ctx // 2
            else:
                return options, size
            options = load.model_copy(update={"n_ctx": n_ctx})


class ServedModel(Engine):
    """An `Engine` with the server's spec and slots."""

    def __init__(self, spec: ModelSpec, path: Path, load: EngineOptions) -> None:
        super().__init__(path, **load.model_dump(exclude_unset=True))
        self.spec, self.name, self.path = spec, spec.name, path
        self.model: LoadedModel = self._model
        self.inputs = self._inputs = InputProcessor(self.model, spec.defaults)
        self.plan, self.batch_scheduler = self.model.runner.plan, self.model.loop.batch_scheduler
        self.executor = self.model.loop.executor
        self.slots = Slots(self.plan.max_sequences)
        self._crowded = self.plan.threads.decode >= len(usable_cpus()) and not self.plan.uses_gpus
        if spec.template is not None:
            try:
                self.inputs.chat  # noqa: B018  (A template that does not compile fails the load.)
            except BaseException:
                self.close()
                raise

    @property
    def generates(self) -> bool:
        return "logits" in self.plan.signature.shapes

    def rest(self) -> float:
        """Seconds between a stream's parts. With no core to spare, each part stalls a step."""
        count = min(self.batch_scheduler.running, _MAX_RESTS) if self._crowded else 1
        return _REST_SECONDS * count

    def retry_after_fault(self) -> None:
        """Run one token if the last step failed, since a load balancer would send nothing more."""
        if self.executor.fault and self.batch_scheduler.idle:
            with contextlib.suppress(LlamaloomError):
                if self.generates:
                    work = self._completions([0], {"max_tokens": 1}, chat=False).requests
                else:
                    work = [PoolingRequest([0], range(1), (self.plan.signature.result,))]
                self.model.submit(work)

    def submit(self, requests: Sequence[Request], caller: str) -> RequestGroup:
        """Submit requests. They share the prefix cache only with those of the same `caller`."""
        for request in requests:
            request.cache_salt = caller
        return self.model.submit(requests)
