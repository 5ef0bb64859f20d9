"""Workers on loopback, and what their clients do when things go wrong."""

import contextlib
import gc
import os
import random
import re
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from llamaloom import Engine, Llama
from llamaloom.config.options import LoadOptions
from llamaloom.errors import ComputeError, InputError, PluginError
from llamaloom.ggml.arena import Arena
from llamaloom.ggml.buffers import DeviceBuffer
from llamaloom.ggml.types import F32
from llamaloom.plugins import installed_plugins
from llamaloom.remote import protocol
from llamaloom.runtime.planning.devices import open_machine
from tests.checkpoints import relative_error
from tests.cli import COMMAND, llamaloom
from tests.models import loaded, logits_of, random_tokens, run
from tests.workers import worker

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def test_a_ggml_whose_protocol_the_relays_lack_is_refused(tiny_file, workers, monkeypatch):
    monkeypatch.setattr("llamaloom.remote.protocol.PROTOCOL", (99, 0, 0))
    with pytest.raises(PluginError, match=r"speaks RPC 99\.0\.0"):
        Engine(tiny_file, rpc=workers)


@contextlib.contextmanager
def listening(serve):
    """The address of a server on loopback that hands its first connection to a function."""

    def accept():
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            serve(peer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def cut_off(address, answers):
    """Passes traffic on, until the worker has sent so many pieces."""

    def serve(client):
        def forward():
            with contextlib.suppress(OSError):
                while data := client.recv(1 << 20):
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(protocol.Address.parse(address)) as upstream:
            for end in client, upstream:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward, daemon=True).start()
            for _ in range(answers):
                client.sendall(upstream.recv(1 << 20))
            client.shutdown(socket.SHUT_RDWR)
            upstream.shutdown(socket.SHUT_RDWR)

    return listening(serve)


def free_bytes(address):
    machine = open_machine(installed_plugins(), LoadOptions(rpc=address, device="RPC0"))
    with contextlib.closing(machine):
        return next(iter(machine.gpus.values())).free


def test_the_command_line_splits_a_model_between_workers(small_file, workers):
    flags = "run", "-m", small_file, "-no-cnv", "-p", "a", "-n", 8, "--temp", 0
    done = llamaloom(*flags, "--rpc", workers, "-ngl", "all", "-ts", "3,2", "-c", 256)
    assert "on RPC0 (3 layers), RPC1 (2 layers)" in done.stderr
    assert done.stdout == llamaloom(*flags, "--device", "none").stdout


def test_a_worker_binds_to_loopback_warns_and_stops_at_ctrl_c(small_file):
    with worker() as started:
        assert started.address.startswith("127.0.0.1:")
        assert "no authentication" in started.log
        children = Path(f"/proc/{started.process.pid}/task/{started.process.pid}/children")
        servers = children.read_text().split() if children.exists() else []
        with Engine(small_file, rpc=started.address, n_ctx=256) as engine:
            engine.generate([5], **GREEDY)
            assert started.interrupt() == 0
            with pytest.raises(ComputeError, match=f"worker {started.address} was lost"):
                for seed in range(100):
                    engine.generate([seed], **GREEDY)
        assert "Traceback" not in started.log
    for server in servers:
        state = Path(f"/proc/{server}/status")
        assert not state.exists() or "zombie" in state.read_text()


def test_mem_is_what_clients_plan_with_and_the_plan_is_what_they_take(small_file):
    with worker("--mem", 40) as started:
        address = started.address
        assert free_bytes(address) == 40 << 20
        with loaded(small_file, rpc=address, n_ubatch=64) as model:
            plan = model.runner.plan
            assert 4096 < plan.kv_cache.cells < 32768
            taken = (40 << 20) - free_bytes(address)
            assert plan.usage()[plan.weights.layer_devices[0]].total == pytest.approx(
                taken, rel=0.1
            )
            with pytest.raises(ComputeError, match=f"{address}.* needs .* MiB free"):
                Engine(small_file, rpc=address, n_gpu_layers="all")
        assert free_bytes(address) == 40 << 20


def test_two_models_share_a_worker(small_file, workers):
    address = workers.split(",")[0]
    with Engine(small_file, device="none") as cpu:
        expected = cpu.generate([5, 6], **GREEDY).tokens

    def answer(_):
        with Llama(small_file, n_gpu_layers=-1, rpc=address, verbose=False) as model:
            assert model._model.runner.plan.uses_gpus
            tokens = model.generate([5, 6], temp=0)
            return [next(tokens) for _ in range(8)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, range(2))) == [expected] * 2


def test_weights_may_alternate_between_workers(experts_file, workers):
    tokens, overrides = random_tokens(9), "attn_k=RPC0,attn_v=RPC1,ffn_up=RPC0,gate_inp=RPC1"
    logits = logits_of(experts_file, tokens, rpc=workers, n_ctx=256, override_tensor=overrides)
    assert relative_error(logits, logits_of(experts_file, tokens, kernels=False)) < 0.01


def test_a_worker_that_dies_ends_the_command_with_its_name(small_file):
    with worker() as started:
        address = started.address
        flags = "-m", small_file, "-no-cnv", "-p", "a", "--ignore-eos", "--rpc", address
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, "run", *flags], **pipes) as client:
            client.stdout.read(1)
            started.process.send_signal(signal.SIGKILL)
            said = client.communicate(timeout=60)[1].decode()
    assert client.returncode == 1
    assert f"error: The RPC worker {address} was lost" in said


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_a_connection_may_break_at_any_moment(small_file, workers, mode):
    """Each try ends in an error that names the worker, or in the right answer and state."""
    first, second = workers.split(",")
    options = {"n_ctx": 256, "n_gpu_layers": "all", "tensor_split": [1, 1], "split_mode": mode}

    def work(address):
        with Engine(small_file, rpc=[first, address], **options) as engine:
            return engine.generate([5, 6], **GREEDY).tokens, bytes(engine.save_state([5, 6, 7]))

    expected, failures = work(second), 0
    for answers in [*range(12), *random.Random(0).sample(range(12, 130), 16)]:
        with cut_off(second, answers) as address:
            try:
                assert work(address) == expected
            except ComputeError as error:
                assert f"RPC worker {address} " in str(error)
                failures += 1
    assert failures > 12


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"", "cannot be used"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not in ggml's RPC protocol"),
        (b"\x1c" + bytes(7) + b"\x04\x00\x01" + bytes(25), "version 4.0.1 of the protocol"),
    ],
)
def test_another_kind_of_server_is_named_and_refused(small_file, reply, message):
    with (
        listening(lambda peer: peer.recv(99) and peer.sendall(reply)) as address,
        pytest.raises(ComputeError, match=f"{address}.*{message}"),
    ):
        Engine(small_file, rpc=address)


def test_an_unreachable_worker_is_named(small_file, workers):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = llamaloom("run", "-m", small_file, "-p", "a", "--rpc", f"{workers},{address}")
    assert done.returncode == 1
    assert f"The RPC worker {address} cannot be reached" in done.stderr


@pytest.mark.parametrize("text", ["127.0.0.1", ":1", "127.0.0.1:0", "127.0.0.1:99999", "a:²"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(InputError, match="host:port"):
        protocol.Address.parse(text)


def test_a_worker_outlives_clients_that_send_nonsense(small_file, workers):
    address, choose = workers.split(",")[0], random.Random(0)
    hello = protocol.header(protocol.HELLO, 24) + bytes(24)
    for start in b"", hello, hello + protocol.header(protocol.COMPUTE, 40):
        with socket.create_connection(protocol.Address.parse(address)) as client:
            client.sendall(start + choose.randbytes(60))
    with Engine(small_file, rpc=address, n_ctx=256) as engine:
        assert len(engine.generate([5], **GREEDY).tokens) == 8


def test_a_server_that_dies_before_its_greeting_is_replaced():
    with worker("--mem", 99) as started:
        address = started.address
        [spare] = psutil.Process(started.process.pid).children()
        spare.suspend()
        threading.Timer(1, spare.kill).start()
        assert free_bytes(address) == 99 << 20


def test_a_worker_declines_to_talk_to_other_workers(workers):
    peer = socket.create_connection(protocol.Address.parse(workers.split(",")[0]), 30)
    with (
        contextlib.closing(protocol.Connection(peer)) as client,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        client.ask(protocol.HELLO, protocol.NO_CAPABILITIES)
        as_second_of_two = struct.pack("<4I64s", 0, 1, 2, other.getsockname()[1], b"127.0.0.1")
        assert client.ask(protocol.COMM_INIT, as_second_of_two) == protocol.NO
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_graph_runs_again_after_a_buffer_is_freed(small_file, workers):
    with loaded(small_file, rpc=workers, n_ctx=256, n_gpu_layers="all") as model:
        expected = run(model, [5, 6], chunk=1)
        (arena := Arena(1)).tensor(F32, (8,))
        device = model.runner.plan.weights.layer_devices[0]
        DeviceBuffer(arena, device.buffer_type(), weights=False, purpose="a test").close()
        model.runner.pages.truncate(0, 0)
        assert np.array_equal(run(model, [5, 6], chunk=1), expected)


def test_a_port_that_is_taken_is_an_error(workers):
    done = llamaloom("rpc-worker", "--port", workers.rpartition(":")[2])
    assert done.returncode == 1
    assert re.search("cannot listen on 127.0.0.1:.* in use", done.stderr)


def test_a_forked_child_neither_uses_nor_frees_its_parents_worker(small_file, workers):
    with Engine(small_file, rpc=workers, n_ctx=256) as engine:
        expected = engine.generate([5], **GREEDY).tokens
        if not (child := os.fork()):
            try:
                engine.generate([6], **GREEDY)
            except ComputeError:
                engine.close()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert engine.generate([5], **GREEDY).tokens == expected


def test_a_model_that_is_dropped_gives_the_workers_memory_back(small_file):
    with worker("--mem", 99) as started:
        Engine(small_file, rpc=started.address, n_ctx=256).generate([5], **GREEDY)
        gc.collect()
        started.wait_for("left")
        assert free_bytes(started.address) == 99 << 20


def test_ctrl_c_ends_a_command_whose_worker_is_frozen(small_file):
    with worker() as frozen:
        flags = ["-no-cnv", "-p", "a", "-n", "4000", "--ignore-eos", "--rpc", frozen.address]
        client = subprocess.Popen([*COMMAND, "run", "-m", small_file, *flags], stdout=-1)
        try:
            client.stdout.read(1)
            frozen.process.send_signal(signal.SIGSTOP)
            client.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.wait(5)
            client.send_signal(signal.SIGINT)
            assert client.wait(30) == 130
        finally:
            client.kill()
            client.communicate()
