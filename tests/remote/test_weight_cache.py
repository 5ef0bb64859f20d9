"""A worker's cache of weights on disk."""

import contextlib
import hashlib
import random
import socket
import time

import gguf
import numpy as np
import pytest

from benchmarks.random_models import Sizes, write_random_llama
from llamaloom.errors import InputError
from llamaloom.ggml.types import I8
from llamaloom.remote import protocol
from llamaloom.remote.tensors import WireTensor
from llamaloom.remote.weight_cache import WeightCache
from tests.models import logits_of
from tests.workers import worker

DATA = random.Random(0).randbytes(1000)
ENTRY = 1000 + 80


def key(number):
    return hashlib.sha256(bytes([number])).digest()


def store(cache, number, *, used_before=float("inf")):
    pieces = cache.storing(key(number), len(DATA), [DATA[:7], DATA[7:]], used_before=used_before)
    assert b"".join(pieces) == DATA


def fetch(cache, number):
    written = []

    def write(size, pieces):
        written.append(b"".join(pieces))
        assert size == len(written[0]) == len(DATA)

    return written[0] if cache.send(key(number), write) else None


def held(cache):
    return [number for number in range(9) if (cache.folder / key(number).hex()).exists()]


def test_the_entry_used_longest_ago_goes_and_other_files_stay(tmp_path):
    cache = WeightCache(tmp_path, 3 * ENTRY, print)
    (tmp_path / "notes.txt").write_bytes(bytes(9999))
    for number in range(3):
        store(cache, number)
    assert fetch(cache, 0) == DATA
    store(cache, 3)
    assert held(cache) == [0, 2, 3]
    assert held(WeightCache(tmp_path, ENTRY, print)) == [3]
    assert (tmp_path / "notes.txt").exists()


def test_a_model_larger_than_the_cache_keeps_its_start(tmp_path):
    cache = WeightCache(tmp_path, 3 * ENTRY, print)
    store(cache, 8)
    time.sleep(0.02)
    began = time.time()
    for number in range(5):
        store(cache, number, used_before=began)
    assert held(cache) == [0, 1, 2]


def test_any_damage_is_a_miss_that_removes_the_entry(tmp_path):
    cache, choose = WeightCache(tmp_path, 9 * ENTRY, (said := []).append), random.Random(0)
    path = tmp_path / key(0).hex()
    store(cache, 0), store(cache, 1)
    whole = path.read_bytes()
    damaged = [b"", whole[:40], whole[:-1], whole + DATA, (tmp_path / key(1).hex()).read_bytes()]
    for place in *range(0, 48, 5), *choose.sample(range(len(whole)), 20):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for content in damaged:
        path.write_bytes(content)
        assert fetch(cache, 0) is None
        assert held(cache) == [1]
    assert len(said) == len(damaged)


def test_an_interrupted_write_leaves_no_entry(tmp_path):
    cache = WeightCache(tmp_path, 9 * ENTRY, print)
    pieces = cache.storing(key(0), len(DATA), [DATA[:7], DATA[7:]], used_before=0)
    next(pieces)
    [partial] = tmp_path.iterdir()
    pieces.close()
    assert not partial.exists()
    partial.write_bytes(DATA)  # As after a kill.
    assert fetch(WeightCache(tmp_path, 9 * ENTRY, print), 0) is None
    assert not partial.exists()


def test_a_folder_that_fails_is_named_and_the_weights_still_pass(tmp_path):
    cache = WeightCache(tmp_path / "rpc", 9 * ENTRY, (said := []).append)
    cache.folder.rmdir()
    store(cache, 0)
    assert "was not cached" in said[0]
    cache.folder.touch()
    with pytest.raises(InputError, match=r"cannot be cached in .*rpc"):
        WeightCache(cache.folder, ENTRY, print)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path))
    return tmp_path / "rpc"


def test_a_worker_stores_large_weights_alone_and_loads_them_again(folder, tmp_path):
    sizes = Sizes(layers=1, width=256, hidden=256, heads=4, kv_heads=1, vocabulary=21504)
    write_random_llama(path := tmp_path / "wide.gguf", sizes, "F16")
    [output] = [t for t in gguf.GGUFReader(path).tensors if t.name == "output.weight"]
    with worker("--device", "CPU") as started:
        options = {"rpc": started.address, "n_gpu_layers": "all", "n_ctx": 256, "n_ubatch": 8}
        expected = logits_of(path, [5, 6], **options)
        [entry] = folder.iterdir()
        assert entry.read_bytes()[48:-32] == output.data.tobytes()
        assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)

        before = entry.stat()
        assert np.array_equal(logits_of(path, [5, 6], **options), expected)
        assert entry.stat().st_ino == before.st_ino
        assert entry.stat().st_mtime > before.st_mtime

        with entry.open("r+b") as file:
            file.seek(5000)
            file.write(DATA)
        assert np.array_equal(logits_of(path, [5, 6], **options), expected)
        assert "is damaged" in started.log
        assert entry.read_bytes()[48:-32] == output.data.tobytes()

        # ggml offers no hash for activations or the KV cache, however large they are.
        address, size = protocol.Address.parse(started.address), 11 << 20
        with contextlib.closing(protocol.Connection(socket.create_connection(address))) as client:
            client.ask(protocol.HELLO, protocol.NO_CAPABILITIES)
            tensor = WireTensor.dense(8, I8, (size,))
            buffer = client.ask(protocol.ALLOCATE, protocol.ALLOCATION.pack(0, size))[:8]
            tensor.buffer, tensor.data = protocol.PAIR.unpack(
                buffer + client.ask(protocol.BASE, buffer)
            )
            client.tell(protocol.WRITE, tensor.pack() + protocol.NO + bytes(8 + size))
            client.ask(protocol.DEVICE_COUNT)
        assert list(folder.iterdir()) == [entry]


def test_a_size_of_0_asks_for_no_hashes_and_makes_no_folder(folder):
    with worker("--cache-size", 0) as started:
        peer = socket.create_connection(protocol.Address.parse(started.address))
        with contextlib.closing(protocol.Connection(peer)) as client:
            assert not protocol.wants_hashes(client.ask(protocol.HELLO, protocol.NO_CAPABILITIES))
    assert not folder.exists()
