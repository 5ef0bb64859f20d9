"""The models of the cache, as a server with no model of its own offers them."""

import functools
from pathlib import Path

from ..api.model_spec import ModelSpec, make_model_spec
from ..api.params import Settings
from ..errors import InputError
from ..hub.catalog import CachedModel, cached_models, find_cached
from ..hub.conversions import conversion_pins


class CachedSpecs:
    """Specs that name finished files, so that no request can start a download or a conversion."""

    def __init__(self, options: Settings, sampling: Settings) -> None:
        self._options, self._sampling = options, sampling
        checked = make_model_spec([], "", Path, options, sampling)  # Even if the cache is empty.
        if checked.serving.alias:
            raise InputError("--alias names one model. Give that model too.")
        self._pins = conversion_pins(checked.load.plugins)
        self._encoders = checked.load.mmproj_auto and checked.load.mmproj is None
        self._specs: dict[CachedModel, ModelSpec] = {}

    def read(self) -> list[ModelSpec]:
        models = [one for one in cached_models() if not one.converted or one.pins == self._pins]
        self._specs = {one: self._specs.get(one) or self._spec(one) for one in models}
        return list(self._specs.values())

    def full_name(self, name: str) -> str:
        """That of the model that a short name means, among those that were last read."""
        return find_cached(name, list(self._specs)).name

    def _spec(self, model: CachedModel) -> ModelSpec:
        options = dict(self._options)
        if model.projector and self._encoders:
            options["optional_mmproj"] = str(model.projector)
        names, find = list(map(str, model.names)), functools.partial(_finished, model.path)
        return make_model_spec(names, str(model.path), find, options, self._sampling)


def _finished(path: Path, **_: object) -> Path:
    return path
