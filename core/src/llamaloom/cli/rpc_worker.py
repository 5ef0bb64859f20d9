"""Lend this machine's GPUs, or else its CPU, to clients that name it with --rpc, until Ctrl-C."""

import argparse
import contextlib
import ipaddress

from ..errors import InputError
from ..ggml import probes
from ..remote.protocol import DEFAULT_PORT, Address
from ..remote.weight_cache import WeightCache
from ..remote.worker import RpcWorker
from ..system import host
from ..tools import device_server
from . import flags, say

_CACHE_MIB = 65536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-H", "--host", default="127.0.0.1", help="address to listen on (default: 127.0.0.1)")
    add(
        "-p",
        "--port",
        type=flags.count,
        default=DEFAULT_PORT,
        metavar="N",
        help=f"0 takes any that is free (default: {DEFAULT_PORT})",
    )
    add("-m", "--mem", type=flags.count, metavar="MIB", help="most to lend of each device's memory")
    add("-d", "--device", default="", metavar="NAME,...", help="devices to lend")
    add("-t", "--threads", type=flags.count, metavar="N", help="default: one per physical core")
    add(
        "--no-kernels",
        dest="kernels",
        action="store_false",
        help="on the CPU, multiply with ggml's kernels and not llamaloom's",
    )
    add("-c", "--cache", action="store_true", help="fail if weights cannot be cached on disk")
    add(
        "--cache-size",
        type=flags.count,
        default=_CACHE_MIB,
        metavar="MIB",
        help=f"most to keep of clients' weights on disk; 0 keeps none (default: {_CACHE_MIB})",
    )


def _open_cache(arguments: argparse.Namespace) -> WeightCache | None:
    if not arguments.cache_size:
        if arguments.cache:
            raise InputError("--cache and --cache-size 0 contradict each other. Give one.")
        return None
    try:
        return WeightCache(host.cache_folder() / "rpc", arguments.cache_size << 20, say)
    except InputError as error:
        if arguments.cache:
            raise
        say(f"warning: {error}")
        return None


def execute(arguments: argparse.Namespace) -> int:
    if arguments.port >= 1 << 16:
        raise InputError(f"--port is {arguments.port}. Give a number up to 65535.")
    if arguments.mem == 0:
        raise InputError("--mem 0 leaves nothing to lend. Give a number of MiB, or leave it out.")
    if not arguments.host:
        raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
    names = [name.strip() for name in arguments.device.split(",") if name.strip()]
    _, devices, problems = device_server.devices_to_lend(names)
    for problem in problems:
        say(f"warning: {problem}")
    threads = min(arguments.threads or host.default_threads(), len(host.usable_cpus()))
    if (arguments.threads or 0) > threads:
        say(f"warning: there are CPUs for only {threads} threads.")
    # To ggml, all of the host's memory is free.
    in_ram = {number for number, device in enumerate(devices) if device.kind != "gpu"}
    cache = _open_cache(arguments)
    products = device_server.cpu_products(devices) if arguments.kernels else None
    worker = RpcWorker(
        Address(arguments.host, arguments.port),
        device_server.command(devices, threads, kernels=bool(products)),
        limit=arguments.mem and arguments.mem << 20,
        cache=cache,
        free=lambda number: host.available_memory() if number in in_ram else None,
        flashes=lambda n, shape: n < len(devices) and probes.flashes(devices[n], shape),
        report=say,
    )
    with contextlib.closing(worker), contextlib.suppress(KeyboardInterrupt):
        private = ipaddress.ip_address(worker.address.host.partition("%")[0]).is_loopback
        say(
            "warning: the RPC protocol has no authentication and no encryption. Whoever can "
            f"connect, {'from this machine' if private else 'FROM ANYWHERE ON THE NETWORK'}, can "
            "run code as this user. Use it only on a network that you trust."
        )
        if cache:
            say(f"caching up to {arguments.cache_size:,} MiB of weights in {cache.folder}")
        if products:
            say(f"multiplying with llamaloom's {products.name} kernels")
        lent = ", ".join(f"{device.name} ({device.description})" for device in devices)
        say(f"lending {lent} on {worker.address}")
        worker.serve()
    say("stopped")
    return 0
