"""The CUDA backend, for NVIDIA's cards."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("cuda", f"{__name__}.backend:CudaBackend")]
