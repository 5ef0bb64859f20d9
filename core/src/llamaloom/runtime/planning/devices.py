"""Device discovery: opens the devices that the options ask for, and reads their free memory."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...config.options import DeviceOptions
from ...errors import ComputeError, InputError, did_you_mean
from ...ggml import probes
from ...ggml.devices import Device, DeviceMemory
from ...ggml.rpc import remote_devices
from ...plugins import Plugins
from ...plugins.backends import Started, remote_backend, start_backends
from ...remote.link import Link
from ...remote.protocol import Address
from ...system import host

_CLOSE_TIMEOUT_SECONDS = 3
_MAX_GPUS = 15  # With the CPU, all that ggml's scheduler takes.


@dataclass(frozen=True)
class Machine:
    """The devices, free memory, cores and RPC connections that a plan is made for."""

    cpu: Device
    backends: Mapping[Device, Started]
    gpus: Mapping[Device, DeviceMemory] = field(default_factory=dict)
    """In the order in which they take layers."""
    accelerator: Device | None = None
    free: int | None = None
    """The host's free bytes, if the system tells."""
    swap: int = 0
    cores: int = 1
    cpus: int = 1
    problems: Sequence[str] = ()
    """Why backends that are installed cannot run."""
    links: Sequence[Link] = ()

    def main_gpu(self, options: DeviceOptions) -> Device:
        if options.main_gpu >= len(self.gpus):
            raise InputError(
                f"--main-gpu is {options.main_gpu}, but {self.only_gpus()}. The first is 0."
            )
        return list(self.gpus)[options.main_gpu]

    def only_gpus(self) -> str:
        """The end of a message about a GPU that is not there."""
        names = [gpu.name for gpu in self.gpus]
        return f"there {'are' if names[1:] else 'is'} only {', '.join(names)}"

    def flashes(self, device: Device, shape: probes.FlashShape) -> bool:
        """Whether a device has such flash attention. ggml says so of any RPC worker's."""
        if not device.remote:
            return probes.flashes(device, shape)
        link = next((link for link in self.links if str(link.address) == device.description), None)
        if link and (answer := link.flashes(device.index, shape)) is not None:
            return answer
        # Most GPUs need keys and values of one type, and some would ignore row lists.
        return shape.key_type == shape.value_type and not shape.row_lists

    def check(self, *, probe: bool = False) -> None:
        """Raise if an RPC worker was lost, in which case all that was read since is invalid.

        With `probe`, it also finds a worker that has left since it was last used.
        """
        for link in self.links:
            if probe:
                link.probe()
            link.check()

    @contextlib.contextmanager
    def rpc_timeout(self) -> Iterator[None]:
        """Within this, an RPC worker that is frozen or still busy soon counts as lost."""
        timers = [threading.Timer(_CLOSE_TIMEOUT_SECONDS, link.hang_up) for link in self.links]
        try:
            for timer in timers:
                with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                    timer.start()
            yield
        finally:
            for timer in timers:
                timer.cancel()

    def close(self) -> None:
        for link in self.links:
            link.close()


def open_machine(plugins: Plugins, options: DeviceOptions) -> Machine:
    named = [name.lower() for name in options.device]
    if "none" in named and (len(named) > 1 or options.rpc):
        raise InputError("--device none leaves no room for other devices or for --rpc.")
    wanted = bool(options.n_gpu_layers or options.op_offload or options.override_tensor)
    wanted = named != ["none"] and (wanted or bool(named or options.rpc))
    started, failures = start_backends(plugins, gpus=wanted, only=options.backends)
    problems = list(map(str, failures))
    with contextlib.ExitStack() as undo:
        links, backends = [], dict[Device, Started]()
        # Remote devices come first, so that the logits are made near the sampler.
        for address in _addresses(options.rpc):
            remote = remote_backend(started)
            links.append(undo.enter_context(contextlib.closing(Link(address))))
            backends |= dict.fromkeys(_devices_of(links[-1], remote, len(backends)), remote)
        backends |= {device: one for one in started for device in one.devices}
        chosen = choose_devices(list(backends), options.device, problems)
        free = host.available_memory()
        machine = Machine(
            cpu=next(device for device in backends if device.is_cpu),
            backends=backends,
            gpus={d: _device_memory(d, free) for d in chosen if d.has_memory and wanted},
            accelerator=next((d for d in chosen if d.kind == "accelerator"), None),
            free=free,
            swap=host.free_swap(),
            cores=host.default_threads(),
            cpus=len(host.usable_cpus()),
            problems=problems,
            links=links,
        )
        machine.check()
        undo.pop_all()
    return machine


def choose_devices(
    devices: Sequence[Device], names: Sequence[str], problems: Sequence[str] = ()
) -> list[Device]:
    """The named devices, or by default all but the CPU, with each card once.

    An integrated GPU would only hold a discrete one back.
    """
    if names:
        by_name = {device.name.lower(): device for device in reversed(devices)}
        for name in names:
            if name.lower() not in (*by_name, "none"):
                known = [device.name for device in devices]
                raise InputError(
                    f"There is no device {name!r}.{did_you_mean(name, known)} There are: "
                    f"{', '.join(known)}. {' '.join(problems) or 'See `llamaloom plugins`.'}"
                )
        chosen = [by_name[name] for name in dict.fromkeys(map(str.lower, names)) if name in by_name]
    else:
        cards: dict[object, Device] = {}
        # Asking for a card's address may take some of its memory.
        several_backends = len({d.library for d in devices if d.has_memory and not d.remote}) > 1
        for device in devices:
            if not device.is_cpu:
                cards.setdefault((several_backends and device.bus_address()) or device, device)
        discrete = any(d.kind == "gpu" and not d.remote for d in cards.values())
        chosen = [d for d in cards.values() if not (discrete and d.kind == "integrated")]
    if len(chosen) > _MAX_GPUS:
        raise InputError(f"There are {len(chosen)} devices. Name up to {_MAX_GPUS} with --device.")
    return chosen


def _addresses(texts: Sequence[str]) -> list[Address]:
    addresses = list(map(Address.parse, texts))
    for address in addresses:
        if addresses.count(address) > 1:
            raise InputError(f"--rpc names the worker {address} twice. Name each once.")
    return addresses


def _devices_of(link: Link, remote: Started, first: int) -> list[Device]:
    devices = remote_devices(remote.backend.native, link.endpoint)
    link.check()
    if not devices:
        raise ComputeError(f"The RPC worker {link.address} offers no device. See its log.")
    return [
        dataclasses.replace(device, name=f"RPC{number}", description=str(link.address), remote=True)
        for number, device in enumerate(devices, first)
    ]


def _device_memory(device: Device, host_free: int | None) -> DeviceMemory:
    room = device.room()
    if device.kind == "integrated" and host_free is not None:
        return room._replace(free=min(room.free, host_free))
    return room
