"""Starts backend plugins, and finds the device to run on."""

import warnings

from ..errors import LlamaloomError, LlamaloomWarning, PluginError
from ..ggml.devices import Device, load_devices
from ..hookspecs import Backend
from ..plugins import Plugins


def start_backend(plugins: Plugins, name: str) -> tuple[Backend, tuple[Device, ...]]:
    """The backend and its devices, or a PluginError that says why it cannot run."""
    backend_type = plugins.backends.load(name)
    try:
        backend = backend_type()
        return backend, load_devices(backend.native)
    except LlamaloomError:
        raise
    except Exception as error:
        raise plugins.backends.broken(name, error) from error


def find_cpu(plugins: Plugins) -> tuple[str, Backend, Device]:
    """The first backend that has a CPU device. Those that fail are reported and passed over."""
    found, failures = [], []
    for name in plugins.backends.names:
        try:
            backend, devices = start_backend(plugins, name)
        except LlamaloomError as error:
            failures.append(error)
        else:
            found += [(name, backend, device) for device in devices if device.is_cpu]
    if not found:
        if len(failures) == 1:
            raise failures[0]
        if failures:
            raise PluginError("No backend can run. " + " ".join(map(str, failures)))
        raise plugins.backends.absent("a CPU device")
    for failure in failures:
        warnings.warn(str(failure), LlamaloomWarning, stacklevel=2)
    return found[0]
