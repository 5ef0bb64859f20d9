"""Says what this distribution offers. The classes are imported only when they are needed."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1


@hookimpl
def llamaloom_architectures() -> list[Spec]:
    return [Spec("arcee", "llamaloom_arcee.model:Model")]


@hookimpl
def llamaloom_samplers() -> list[Spec]:
    return [Spec("top_a", "llamaloom_arcee.top_a:TopA")]
