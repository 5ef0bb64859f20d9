"""A tiny model for each family and each of its variants."""

import importlib
import pkgutil

from tests.architectures import cases
from tests.models import converted

CASES = {
    name: case
    for module in pkgutil.iter_modules(cases.__path__)
    for name, case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES.items()
}


def prepared(name, folder, **sizes):
    """transformers' model if it has one, which is saved in folder/checkpoint, and its file."""
    model = CASES[name].save(folder / "checkpoint", **sizes)
    return model, converted(folder / "checkpoint", folder / "model.gguf")
