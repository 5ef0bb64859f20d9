"""Model families. Each module here is one, named as in GGUF with `_` for `-`.

Those that start with `clip_` are image encoders. Those with `_` hold what a few families share.
"""

import pkgutil
import re
from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2

_WITH_UNDERSCORES = (
    "hunyuan_vl",
    *("ernie4_5", "ernie4_5-moe", "granite_swa", "hy_v3"),
    *("nemotron_h", "nemotron_h_moe", "seed_oss"),
)
"""The architectures whose names in GGUF have a `_` of their own."""
_WITH_DOTS = ("clip-qwen2.5vl-merger",)


@hookimpl
def llamaloom_architectures() -> Iterator[Spec]:
    names = {re.sub("[-.]", "_", name): name for name in (*_WITH_UNDERSCORES, *_WITH_DOTS)}
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            name = names.get(module.name, module.name.replace("_", "-"))
            yield Spec(name, f"{__name__}.{module.name}:Model")


@hookimpl
def llamaloom_quant_rules() -> Iterator[Spec]:
    yield Spec("falcon", f"{__name__}._quant_rules:Falcon")
    yield Spec("glm5-next", f"{__name__}._quant_rules:Glm5Next")
    yield Spec("llama", f"{__name__}._quant_rules:Llama")
    for name in "deci", "olmo", "qwen2":
        yield Spec(name, f"{__name__}._quant_rules:EightyLayers")
