"""ggml's RPC server, as the process that a worker starts for a client.

Its arguments are the threads, whether to use the CPU backend's kernels, the devices' names and the
endpoint.
"""

import contextlib
import functools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

from ..errors import InputError, LlamaloomError
from ..ggml import rpc
from ..ggml.devices import Device
from ..hookspecs.kernels import Products
from ..plugins import installed_plugins
from ..plugins.backends import Started, find_cpu, remote_backend, start_backends
from ..remote.kernel_relay import serve_with_kernels
from ..remote.protocol import Address, check_ggml, unused_address
from ..runtime.planning.devices import choose_devices


def devices_to_lend(names: Sequence[str]) -> tuple[Started, list[Device], list[str]]:
    """The RPC backend, the devices (by default every GPU, or else the CPU), and any problems."""
    check_ggml()
    on_cpu = {name.lower() for name in names} in ({"cpu"}, {"none"})
    started, failures = start_backends(installed_plugins(), gpus=True)
    problems = [] if on_cpu else list(map(str, failures))
    found = [device for one in started if one.backend.runs_on_workers for device in one.devices]
    problems += [
        f"ggml's RPC server cannot run the backend {one.name!r}, so its devices are not lent."
        for one in started
        if not (on_cpu or one.backend.runs_on_workers)
    ]
    chosen = choose_devices(found, names, problems)
    if names and (helpers := [d.name for d in chosen if d.kind == "accelerator"]):
        raise InputError(f"{helpers[0]} cannot run a layer by itself. Name a GPU or the CPU.")
    chosen = [device for device in chosen if device.kind != "accelerator"]
    return remote_backend(started), chosen or [next(d for d in found if d.is_cpu)], problems


def cpu_products(devices: Sequence[Device]) -> Products | None:
    """The CPU backend's kernels, if the CPU is among the devices and has any."""
    if not any(device.is_cpu for device in devices):
        return None
    _, backend, cpu = find_cpu(installed_plugins())
    return backend.products(cpu.features)


def command(devices: Sequence[Device], threads: int, *, kernels: bool) -> list[str]:
    """Without the endpoint."""
    names = ",".join(device.name for device in devices)
    return [sys.executable, "-m", __name__, str(threads), "on" if kernels else "off", names]


def set_environment() -> None:
    """Set what the backends need on a worker. Their libraries read it as they are loaded."""
    backends = installed_plugins().backends
    for name in backends.names:
        with contextlib.suppress(LlamaloomError):  # The worker has reported it.
            os.environ.update(backends.load(name).worker_environment)


def _run_or_end(serve: Callable[[], None]) -> None:
    try:
        serve()
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _end_with_input() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def _is_news(record: logging.LogRecord) -> bool:
    """The worker itself reports a client that leaves."""
    return getattr(record, "failure", False) and "recv failed" not in record.getMessage()


def _main(threads: str, kernels: str, names: str, endpoint: str) -> None:
    threading.Thread(target=_end_with_input, daemon=True).start()
    log, errors = logging.getLogger("llamaloom.ggml"), logging.StreamHandler()
    errors.addFilter(_is_news)
    log.setLevel(logging.DEBUG)
    log.addHandler(errors)
    set_environment()
    remote, devices, _ = devices_to_lend(names.split(","))
    if kernels == "on" and (products := cpu_products(devices)):
        relay = functools.partial(
            serve_with_kernels,
            Address.parse(endpoint),
            server := unused_address(),
            products,
            device=[device.is_cpu for device in devices].index(True),
            threads=int(threads),
            report=functools.partial(print, file=sys.stderr, flush=True),
        )
        threading.Thread(target=_run_or_end, args=[relay], daemon=True).start()
        endpoint = str(server)
    rpc.serve(remote.backend.native, endpoint, devices, threads=int(threads))
    os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
