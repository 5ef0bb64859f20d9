"""Lend this machine's GPUs, or else its CPU, to clients that name it with --rpc, until Ctrl-C."""

import argparse
import contextlib
import ipaddress

from ..errors import InputError
from ..ggml import probes
from ..remote.protocol import DEFAULT_PORT, Address
from ..remote.worker import RpcWorker
from ..system import host
from ..tools import device_server
from . import flags, llama_flags, say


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
    llama_flags.tolerate(parser, "-c --cache", "a worker writes no file, and is sent each weight")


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
    worker = RpcWorker(
        Address(arguments.host, arguments.port),
        device_server.command(devices, threads),
        limit=arguments.mem and arguments.mem << 20,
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
        lent = ", ".join(f"{device.name} ({device.description})" for device in devices)
        say(f"lending {lent} on {worker.address}")
        worker.serve()
    say("stopped")
    return 0
