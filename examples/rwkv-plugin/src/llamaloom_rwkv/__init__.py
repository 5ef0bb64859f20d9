"""Says what this distribution offers. The model is imported only when it is needed."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_architectures() -> list[Spec]:
    return [Spec("rwkv4", "llamaloom_rwkv.model:Model")]
