"""Model families. Each module here is one, named as in GGUF with `_` for `-`.

Those that start with `clip_` are image encoders. Those with `_` hold what a few families share.
"""

import pkgutil
from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1


@hookimpl
def llamaloom_architectures() -> Iterator[Spec]:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            yield Spec(module.name.replace("_", "-"), f"{__name__}.{module.name}:Model")
