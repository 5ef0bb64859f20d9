"""ggml's CPU device posing as a GPU, on which models are planned and run as on a real one."""

from dataclasses import dataclass

from llamaloom.ggml.devices import Device, DeviceMemory
from llamaloom.hookspecs import Backend
from llamaloom.plugins import installed_plugins
from llamaloom.plugins.backends import Started, start_backends
from llamaloom.runtime.planning import devices

MIB = 1 << 20


@dataclass(frozen=True, eq=False)
class PosingGpu(Device):
    memory: int = 0
    wraps: bool = False
    """Whether it admits that it can wrap host memory, as ggml's CPU device and Metal can."""

    def room(self):
        return DeviceMemory(self.memory, self.memory)

    def maps_files(self):
        return self.wraps and super().maps_files()


def install_gpu(monkeypatch, mib, *, wraps=False):
    """From now on the machine has this one GPU."""
    [own], _ = start_backends(installed_plugins(), gpus=False, only=["cpu"])
    [cpu] = own.devices
    handles = {"handle": cpu.handle, "backend": cpu.backend}
    gpu = PosingGpu("GPU0", "posing", "gpu", **handles, memory=int(mib * MIB), wraps=wraps)
    started = [Started("cpu", Backend(), (gpu,)), own]
    monkeypatch.setattr(devices, "start_backends", lambda *_, **__: (started, []))
    return gpu
