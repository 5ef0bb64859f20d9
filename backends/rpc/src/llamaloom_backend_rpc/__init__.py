"""The RPC backend: devices in other machines, which `llamaloom rpc-worker` lends."""

from pathlib import Path

from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class RpcBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("rpc", f"{__name__}:RpcBackend")]
