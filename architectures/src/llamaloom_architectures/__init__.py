"""Model families. Each module here is one, named as in GGUF with `_` for `-`."""

import pkgutil
from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl


@hookimpl
def llamaloom_architectures() -> Iterator[Spec]:
    for module in pkgutil.iter_modules(__path__):
        yield Spec(module.name.replace("_", "-"), f"{__name__}.{module.name}:Model")
