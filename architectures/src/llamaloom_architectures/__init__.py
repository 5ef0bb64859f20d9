"""Model families. Each module here is one, named as in GGUF with `_` for `-`.

Those that start with `clip_` are image encoders. Those with `_` hold what a few families share.
"""

import pkgutil
from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_architectures() -> Iterator[Spec]:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            yield Spec(module.name.replace("_", "-"), f"{__name__}.{module.name}:Model")


@hookimpl
def llamaloom_quant_rules() -> Iterator[Spec]:
    yield Spec("falcon", f"{__name__}._quant_rules:Falcon")
    yield Spec("llama", f"{__name__}._quant_rules:Llama")
    for name in "deci", "olmo", "qwen2":  # A file can be quantized even if no plugin runs it.
        yield Spec(name, f"{__name__}._quant_rules:EightyLayers")
