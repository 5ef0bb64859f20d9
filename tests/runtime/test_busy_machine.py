"""The default number of threads follows the CPUs that are free."""

import random
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from llamaloom.ggml.devices import load_devices
from llamaloom.ggml.thread_pool import ThreadPool
from llamaloom.system import cpu_load
from llamaloom.system.cpu_load import CpuLoad, Sample
from llamaloom_backend_cpu.backend import CpuBackend
from tests.models import loaded, logits_of, random_tokens, run


@pytest.mark.parametrize(
    ("cpus", "load", "free"),
    [(2, 0.3, 2), (2, 0.67, 1), (2, 1.9, 1), (16, -0.6, 16), (16, 1.05, 15), (16, 7.9, 8)],
)
def test_a_cpu_is_given_up_when_others_use_much_of_it_and_taken_back(cpus, load, free):
    samples = iter([Sample(0, 5, cpus), Sample(1, 5 + load, cpus), Sample(2, 5 + load, cpus)])
    meter = CpuLoad(samples.__next__)
    assert [meter.free_cpus(now) for now in (0.1, 1, 1.1, 2)] == [cpus, free, free, cpus]


def test_another_process_counts_as_load():
    before = cpu_load.sample()
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert cpu_load.sample().others_seconds - before.others_seconds > 0.15


def test_models_in_one_process_share_the_cpus():
    [cpu] = load_devices(CpuBackend.native)
    first, second = (ThreadPool(cpu, 2, CpuLoad(lambda: Sample(1e99, 0, 2))) for _ in range(2))
    with ExitStack() as stack:
        for pool in first, second:
            pool._start = lambda size: None
        assert [stack.enter_context(pool) for pool in (first, second)] == [2, 1]


@pytest.fixture
def two_cores(monkeypatch):
    if len(cpu_load.usable_cpus()) < 2:
        pytest.skip("there is one CPU")
    monkeypatch.delenv("LLAMALOOM_THREADS", raising=False)
    monkeypatch.setattr("llamaloom.system.host.default_threads", lambda: 2)


def test_the_bits_stay_while_the_threads_come_and_go(
    own_products, any_file, two_cores, monkeypatch
):
    choose, sizes, start = random.Random(0), [], ThreadPool._start
    monkeypatch.setattr(CpuLoad, "free_cpus", lambda *_: choose.choice([1, 2]))
    monkeypatch.setattr(ThreadPool, "_start", lambda pool, n: (sizes.append(n), start(pool, n)))
    tokens = random_tokens(150)
    with loaded(any_file) as model:
        ours = np.concatenate(
            [run(model, tokens[:130], chunk=50), run(model, tokens[130:], chunk=1)]
        )
    assert sizes.count(1) > 2 and sizes.count(2) > 2
    assert np.array_equal(ours, logits_of(any_file, tokens, n_threads=1))


def test_a_number_that_the_user_gives_is_kept(tiny_file, two_cores, monkeypatch):
    monkeypatch.setattr(CpuLoad, "free_cpus", lambda *_: pytest.fail("It looked at the load."))
    for options in {"n_threads": 2}, {"n_threads_batch": 2}:
        logits_of(tiny_file, [1, 2], **options)
    monkeypatch.setenv("LLAMALOOM_THREADS", "2")
    logits_of(tiny_file, [1, 2])
