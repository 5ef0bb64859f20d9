"""How long a fast GPU would wait for Python between steps, measured with a stand-in for it."""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from llamaloom import Engine
from llamaloom.engine import overlap_executor, step_executor
from llamaloom.engine.scheduling import time_slice
from llamaloom.ggml import buffers, executor
from llamaloom.ggml.library import lib
from llamaloom.runtime.graph.base_compiler import CompiledGraph
from llamaloom.runtime.graph.compiler import GraphCompiler
from llamaloom.runtime.planning.plan_builder import PlanBuilder

from .random_models import Sizes, write_random_llama

STEP_SECONDS = 0.004
_POLLED_SECONDS = 0.0005
_SIZES = Sizes(layers=32, width=128, hidden=128, heads=2, kv_heads=1, vocabulary=32000)
"""As many layers as Llama 3 8B, and so as large a graph. Its weights are never multiplied."""
_SLOTS, _PROMPT, _ANSWER = 32, 32, 200
_SHORTLISTS, _TOP_K, _FIRST_WORD = 1024, 128, 300
_WARM_UPS = 2  # They build the graphs: for an empty KV cache, and for one with a prefix cache.


class StandIn:
    """A device that is busy for `STEP_SECONDS` after each launch, and computes nothing.

    It replaces ggml's launch and its wait. Graphs are built and allocated, inputs are written and
    results are read as for a GPU. The results are top-128 shortlists of a model's shape.

    The engine's thread sleeps through most of a wait, or with `spin` polls throughout, as it does
    in CUDA's driver by default. Polling keeps the processor's caches warm.

    With `cpu_time` its clock is the process's CPU time, plus the waits, which it skips. Other
    programs then hardly disturb it, but it misses the time that threads take to wake.
    """

    def __init__(self, *, spin: bool = False, cpu_time: bool = False) -> None:
        self._polled = STEP_SECONDS if spin else _POLLED_SECONDS
        self._cpu_time, self._skipped = cpu_time, 0.0
        self.waited = 0.0
        self.launches: list[float] = []
        self._done, self._turn = 0.0, 0
        random, shape = np.random.default_rng(0), (_SHORTLISTS, _TOP_K)
        # Zipf's law, with a steepness for each row: some are nearly certain, and some wide open.
        logits = 20 - np.log(np.arange(1, _TOP_K + 1)) * random.uniform(0.8, 4, (_SHORTLISTS, 1))
        self._logits = random.permuted(logits + random.normal(0, 0.2, shape), axis=1).astype("f4")
        words = _SIZES.vocabulary - _FIRST_WORD
        ids = [random.choice(words, _TOP_K, replace=False) for _ in range(_SHORTLISTS)]
        self._ids = (_FIRST_WORD + np.array(ids)).astype(np.int32)
        self._results: dict[object, list[Any]] = {}  # By graph.
        self._running: list[Any] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        compile_graph = GraphCompiler.compile

        def noting_results(*arguments: Any) -> CompiledGraph:
            compiled = compile_graph(*arguments)
            self._results[compiled.work.graph] = compiled.results
            return compiled

        # The engine sizes its chunks and time slices by the clock, so it must have the same one.
        own = SimpleNamespace(perf_counter=self.now, monotonic=self.now)
        clock = own if self._cpu_time else time
        with (
            mock.patch.object(overlap_executor, "time", clock),
            mock.patch.object(step_executor, "time", clock),
            mock.patch.object(time_slice, "time", clock),
            mock.patch.object(executor, "lib", self),
            mock.patch.object(executor.Executor, "wait", self.wait),
            mock.patch.object(GraphCompiler, "compile", noting_results),
            mock.patch.object(PlanBuilder, "_supports_top_k", lambda *_: True),
        ):
            yield

    def __getattr__(self, name: str) -> Any:
        """The rest of ggml, as the executor sees it."""
        setattr(self, name, found := getattr(lib, name))
        return found

    def now(self) -> float:
        return time.process_time() + self._skipped if self._cpu_time else time.perf_counter()

    def ggml_backend_sched_graph_compute_async(self, _: object, graph: object) -> int:
        self.launches.append(now := self.now())
        assert not self._done, "A step was launched with no wait for the last one."
        self._done, self._running = now + STEP_SECONDS, self._results[graph]
        return int(self.GGML_STATUS_SUCCESS)

    def wait(self) -> None:
        """Other threads may have the GIL meanwhile."""
        if not self._done:
            return
        for tensor, rows in zip(self._running, (self._logits, self._ids), strict=False):
            buffers.write(tensor, rows[self._turn : self._turn + tensor.ne[1]])
        self._turn = (self._turn + 37) % (_SHORTLISTS // 2)
        left = max(0, self._done - self.now())
        if left > self._polled:
            time.sleep(left - self._polled)
        if self._cpu_time:
            self._skipped += max(0, self._done - self.now())
        while not self._cpu_time and self.now() < self._done:
            lib.ggml_version()
        self.waited, self._done = self.waited + left, 0.0


class Turn(NamedTuple):
    """The measurements of one call."""

    idle: float
    """The share of the time from its first launch to its last in which the device was idle."""
    gap: float
    """The median seconds between two steps."""
    spare: float
    """The seconds of each step in which the engine's thread only waited for the device."""


class Case(NamedTuple):
    """Requests that are submitted together, to an engine with `_SLOTS` slots."""

    name: str
    requests: int
    repeat_penalty: float = 1.0
    """Penalties are no standard stage, so such requests sample between the steps."""
    uneven: bool = False
    """Whether the answers end at different times, so that batches keep changing their shape."""


_TARGETS = Case("1 request", 1), Case("32 requests", 32)
_OTHERS = (
    Case("1, with a penalty", 1, repeat_penalty=1.1),
    Case("32, with a penalty", 32, repeat_penalty=1.1),
    Case("64 that come and go", 64, uneven=True),
)


def _turn(engine: Engine, device: StandIn, case: Case, seed: int) -> Turn:
    random = np.random.default_rng(seed)
    prompts = random.integers(_FIRST_WORD, _SIZES.vocabulary, (case.requests, _PROMPT)).tolist()
    calls = [(prompts, _ANSWER)]
    if case.uneven:
        calls = [([one], int(random.integers(_ANSWER // 2, _ANSWER))) for one in prompts]
    device.launches.clear()
    device.waited = 0
    streams = [
        engine.stream(own, max_tokens=count, repeat_penalty=case.repeat_penalty)
        for own, count in calls
    ]
    tokens = sum(len(chunk.tokens) for stream in streams for chunk in stream)
    assert tokens == sum(len(own) * count for own, count in calls)
    launches = device.launches
    gaps = [after - before - STEP_SECONDS for before, after in itertools.pairwise(launches)]
    idle = sum(gaps) / (launches[-1] - launches[0])
    return Turn(idle, statistics.median(gaps), device.waited / len(launches))


def report(device: StandIn, *, rounds: int, quick: bool = False) -> None:
    print(f"\nA stand-in device that takes {STEP_SECONDS * 1e3:g} ms a step, with streaming\n")
    print("| Load | Overlap | Device idle | Median gap | Python waits |\n|---|---|---|---|---|")
    cases, paths = (_TARGETS, [True]) if quick else (_TARGETS + _OTHERS, [False, True])
    load: dict[str, Any] = {"kernels": False, "flash_attn": True, "device": "none", "n_threads": 1}
    load |= {"n_parallel": _SLOTS, "n_ctx": 8192}
    with tempfile.TemporaryDirectory() as folder, device.installed():
        write_random_llama(path := Path(folder, "model.gguf"), _SIZES, "Q8_0")
        for case, overlap in itertools.product(cases, paths):
            with Engine(path, overlap=overlap, **load) as engine:
                turns = [_turn(engine, device, case, seed) for seed in range(_WARM_UPS + rounds)]
            del turns[:_WARM_UPS]
            idle, gap, spare = (statistics.median(column) for column in zip(*turns, strict=True))
            spread = f"{min(turns).idle:.1%} to {max(turns).idle:.1%}"
            print(
                f"| {case.name} | {'on' if overlap else 'off'} | {idle:.1%} ({spread}) "
                f"| {gap * 1e3:.3f} ms | {spare * 1e3:.2f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only 1 and 32 requests, with overlap")
    parser.add_argument("--spin", action="store_true", help="poll for the whole of each wait")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    stand_in = StandIn(spin=arguments.spin, cpu_time=arguments.cpu_time)
    report(stand_in, rounds=arguments.rounds, quick=arguments.quick)
