"""Starts backend plugins."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import LlamaloomError, PluginError, warn
from ..ggml.devices import Device, load_devices
from ..ggml.rpc import is_remote
from ..hookspecs import Backend
from . import Plugins


class UnusableBackendError(PluginError):
    """A sound backend, on a machine that lacks its driver or its devices."""


class Started(NamedTuple):
    """A running backend, with its devices."""

    name: str
    backend: Backend
    devices: tuple[Device, ...]

    @property
    def has_cpu(self) -> bool:
        return any(device.is_cpu for device in self.devices)


def start_backend(plugins: Plugins, name: str) -> tuple[Backend, tuple[Device, ...]]:
    """The backend and its devices, or a PluginError that says why it cannot run.

    Only a backend for remote devices has none.
    """
    backend_type = plugins.backends.load(name)
    try:
        try:
            backend = backend_type()
        except PluginError as error:
            raise UnusableBackendError(str(error)) from error
        devices = load_devices(backend.native)
    except LlamaloomError:
        raise
    except Exception as error:
        raise plugins.backends.broken(name, error) from error
    if not devices and not is_remote(backend.native):
        raise UnusableBackendError(f"The backend {name!r} found no device. {backend.no_device}")
    return backend, devices


def start_backends(
    plugins: Plugins, *, gpus: bool, only: Sequence[str] = ()
) -> tuple[list[Started], list[LlamaloomError]]:
    """Those that run, by priority, and why the others do not. One of them has a CPU device.

    Those of `only` must run, and another is added only for that device.
    """
    started = [Started(name, *start_backend(plugins, name)) for name in dict.fromkeys(only)]
    failures = []
    for name in plugins.backends.names:
        if name in only or (only and any(one.has_cpu for one in started)):
            continue
        try:
            if (gpus and not only) or not plugins.backends.load(name).has_gpus:
                found = Started(name, *start_backend(plugins, name))
                started += [found] if found.has_cpu or not only else []
        except LlamaloomError as error:
            failures.append(error)
    if not any(one.has_cpu for one in started):
        if len(failures) == 1:
            raise failures[0]
        if failures:
            raise PluginError("No backend can run. " + " ".join(map(str, failures)))
        raise plugins.backends.absent("a CPU device")
    return sorted(started, key=lambda one: -one.backend.priority), failures


def remote_backend(started: list[Started]) -> Started:
    for one in started:
        if is_remote(one.backend.native):
            return one
    raise PluginError(
        "No working backend speaks RPC. Install llamaloom-backend-rpc (in a clone: pip install "
        "./backends/rpc), or see what `llamaloom plugins` says of it."
    )


def find_cpu(plugins: Plugins) -> tuple[str, Backend, Device]:
    """The first backend that has a CPU device. Those that fail are reported and passed over."""
    started, failures = start_backends(plugins, gpus=False)
    for failure in failures:
        warn(str(failure))
    return next((name, b, d) for name, b, devices in started for d in devices if d.is_cpu)
