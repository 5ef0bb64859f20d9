"""The CPU backend."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("cpu", f"{__name__}.backend:CpuBackend")]
