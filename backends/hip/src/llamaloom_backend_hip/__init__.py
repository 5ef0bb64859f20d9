"""The HIP backend, for AMD's cards."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("hip", f"{__name__}.backend:HipBackend")]
