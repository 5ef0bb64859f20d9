"""The Metal backend, for Apple's GPUs."""

from pathlib import Path

from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class MetalBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    delta_head_sizes = (32, 64, 128)
    no_device = "Metal needs a Mac with Apple Silicon, or a virtual machine that passes its GPU on."


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("metal", f"{__name__}:MetalBackend")]
