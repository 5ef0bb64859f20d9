"""Overlap scheduling gives the answers of the plain path, whatever happens meanwhile."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.random_models import write_random_model
from llamaloom import Engine
from llamaloom.engine.decoding import batch_sampler
from llamaloom.engine.decoding.batch_sampler import BatchSampler, RowSampler
from llamaloom.engine.decoding.sampler_chain import SamplerChain, configure_samplers
from llamaloom.engine.overlap_executor import OverlapExecutor
from llamaloom.engine.requests import generation
from llamaloom.engine.running_sequence import RunningSequence
from llamaloom.engine.speculative.cost_model import StepCostModel
from llamaloom.errors import ComputeError
from llamaloom.ggml.executor import Executor
from llamaloom.hookspecs import SamplerContext
from llamaloom.memory.swap import SwappingPool
from llamaloom.runtime.planning.plan_builder import PlanBuilder
from llamaloom.runtime.runner import ModelRunner
from tests.models import PATHS, loaded, random_tokens
from tests.nan import check_nan_is_contained, poisoned

SIZES = {"vocab_size": 400, "layers": 2, "width": 64, "hidden_width": 64, "heads": 2}
SIZES |= {"kv_heads": 1, "head_size": 32, "context_length": 512, "epsilon": 1e-6}
FAMILIES = {
    "llama": {},
    "gemma3": {"window": 20, "windowed": 2},
    "qwen35": {"layers": 4, "rope_size": 16, "rope_sections": [3, 3, 2, 0], "taps": 4}
    | {"delta_size": 32, "delta_heads": 2, "key_heads": 2, "delta_width": 64},
}
END = 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    for name, own in FAMILIES.items():
        write_random_model(folder / name, name, SIZES | own, "F16", gain=2)
    return {name: folder / name for name in FAMILIES}


@pytest.fixture
def shortlists(monkeypatch):
    """The CPU gives back only the largest logits, as a GPU does."""
    monkeypatch.setattr(PlanBuilder, "_supports_top_k", lambda *_: True)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No request is suspended because the machine is busy."""
    monkeypatch.setattr(generation, "LONG_SLICE", 60)


@pytest.fixture
def like_a_gpu(monkeypatch):
    """A graph runs only once it is waited for, and cached states and windows are swapped out."""
    compute, pools, queued = Executor.compute, PlanBuilder._pools, {}

    def launch(self, work, workspace, *, threads, wait=True):
        assert self not in queued, "its inputs were written over those of the graph before"
        queued[self] = work, workspace, threads
        if wait:
            self.wait()
        return True

    def wait(self):
        if self in queued:
            work, workspace, threads = queued.pop(self)
            compute(self, work, workspace, threads=threads, wait=False)

    monkeypatch.setattr(Executor, "compute", launch)
    monkeypatch.setattr(Executor, "wait", wait)
    monkeypatch.setattr(PlanBuilder, "_pools", lambda self, n, on_gpu: pools(self, n, on_gpu=True))


class Stepped:
    """An engine whose steps the test runs, so that a seed decides all that happens."""

    def __init__(self, engine):
        self.engine, self.loop = engine, engine._model.loop
        self.executor, self.scheduler = self.loop.executor, self.loop.batch_scheduler

    def step(self, count=1):
        while self.loop._arrived:
            self.scheduler.add(self.loop._arrived.popleft())
        for _ in range(count):
            self.executor.step()

    def drain(self):
        for _ in range(5000):
            self.step()
            if self.scheduler.idle:
                return
        raise AssertionError("the engine makes no progress")


@contextmanager
def stepped(path, **load):
    """At the end, no page, state or lease may be left held."""
    with Engine(path, lookup=False, **load) as engine:
        driver, runner = Stepped(engine), engine._model.runner
        driver.loop._thread = driver  # So that it starts none.
        try:
            yield driver
        finally:
            driver.loop._thread = None
        driver.scheduler.kv_cache_manager.prefix_cache.clear()
        assert (runner.pages.allocator.used, runner.pages.states.used) == (0, 1)
        assert not driver.executor.in_flight and not any(g._readers for g in runner.guards)


class Call:
    """A random request, with all that its caller and its callbacks get to see."""

    def __init__(self, seed, starts):
        choose = random.Random(seed)
        start = choose.choice(starts)[: choose.randint(1, 50)]
        self.prompt = start + random_tokens(choose.choice([0, 0, 3, 20]), seed=seed)
        self.seen, self.at = [], choose.randint(1, 20)
        self.options = {"seed": seed, "max_tokens": choose.choice([1, 2, 15, 40, -1])}
        self.options |= choose.choice(
            [
                {},
                {},
                {"temperature": 0},
                {"ignore_eos": True, "top_k": 9, "top_p": 0.7, "temperature": 2},
                {"repeat_penalty": 1.3},
                {"mirostat_mode": 2},
                {"logprobs": 2, "prompt_logprobs": 1},
                {"logit_bias": {END: 4}},
                {"regex": r"([a-e]{2}, and then ){3}"},
                {"context_shift": True, "max_tokens": 110, "ignore_eos": True},
                {"logits_processor": self.watch},
                {"logits_processor": self.fail},
                {"stopping_criteria": self.stop},
            ]
        )
        self.options |= choose.choice([{}, {}, {"stop": ["d31", "7 w", "0 word3"]}, {"n": 2}])
        if callable(self.options.get("logits_processor") or self.options.get("stopping_criteria")):
            self.options["n"] = 1  # Two answers' callbacks may take turns in any order.

    def watch(self, tokens, logits):
        self.seen.append((list(tokens), logits.tobytes()))
        return logits

    def fail(self, tokens, logits):
        if len(self.seen) == self.at:
            raise ZeroDivisionError
        return self.watch(tokens, logits)

    def stop(self, tokens, logits):
        self.watch(tokens, logits)
        return len(self.seen) == self.at

    def start(self, engine):
        self.stream = engine.stream(self.prompt, **self.options)
        return self

    def read(self):
        """Each answer's chunks, and the kind of any error."""
        answers = [[] for _ in range(self.options.get("n", 1))]
        try:
            for chunk in self.stream:
                if done := chunk.completion:
                    done = replace(done, timings=None, usage=done.usage.completion_tokens)
                answers[chunk.index].append(replace(chunk, completion=done))
        except (ZeroDivisionError, ComputeError) as error:
            return answers, type(error)
        return answers, None


def check_against_the_plain_path(path, seed, *, faults=None, **load):
    """Calls arrive and are cancelled at random. The plain path then runs each to its end."""
    choose, load = random.Random(seed), {"n_ctx": 128, "n_ubatch": 24, "n_parallel": 4} | load
    starts = [random_tokens(50, seed=seed + number) for number in range(3)]
    seeds, calls, cancelled = range(100 * seed, 100 * seed + 16), [], set()
    failing = faults(choose) if faults else nullcontext()
    with stepped(path, overlap=True, **load) as driver, failing:
        for own in seeds:
            calls.append(Call(own, starts).start(driver.engine))
            driver.step(choose.randrange(16))
            if choose.random() < 0.2:
                cancelled.add(victim := choose.choice(calls[-3:]))
                victim.stream.cancel()
            if choose.random() < 0.3 and (running := driver.scheduler.sequences):
                driver.scheduler._preempt(choose.choice(running))  # As for a fair share.
        driver.drain()
    load.pop("draft_model", None)
    with stepped(path, overlap=False, **load) as plain:
        references = [Call(own, starts).start(plain.engine) for own in seeds]
        plain.drain()
    whole = 0
    for call, reference in zip(calls, references, strict=True):
        (answers, error), (expected, expected_error) = call.read(), reference.read()
        if call not in cancelled and error is not ComputeError:
            assert (answers, error, call.seen) == (expected, expected_error, reference.seen)
            whole += 1
            continue
        assert faults or error is not ComputeError
        assert call.seen == reference.seen[: len(call.seen)]
        for chunks, right in zip(answers, expected, strict=True):
            sent = [chunk for chunk in chunks if not chunk.completion]
            assert sent == right[: len(sent)]
    assert whole > 4
    return driver


@pytest.mark.usefixtures("library_path", "shortlists")
class TestTheSameAnswers:
    @pytest.mark.parametrize("seed", range(2))
    @pytest.mark.parametrize("family", FAMILIES)
    def test_under_stops_limits_cancellation_preemption_and_arrivals(self, files, family, seed):
        driver = check_against_the_plain_path(files[family], seed)
        assert driver.executor.steps_ahead > 50 and driver.executor.withdrawals
        assert driver.scheduler.preemptions

    @pytest.mark.parametrize("family", FAMILIES)
    def test_when_predictions_are_often_wrong_or_unsure(self, files, family, monkeypatch):
        sample, spoil = BatchSampler.__call__, random.Random(0)

        def unreliable(*arguments):
            return [spoil.choice([token, token, 7, END, -1]) for token in sample(*arguments)]

        monkeypatch.setattr(BatchSampler, "__call__", unreliable)
        monkeypatch.setattr(batch_sampler, "_ROUNDING", 0.01)
        assert check_against_the_plain_path(files[family], 3).executor.withdrawals > 10

    @pytest.mark.usefixtures("like_a_gpu")
    @pytest.mark.parametrize("family", ["gemma3", "qwen35"])
    def test_when_the_device_lags_and_swaps(self, files, family, monkeypatch):
        swap_in, returned = SwappingPool._swap_in, []
        monkeypatch.setattr(
            SwappingPool,
            "_swap_in",
            lambda pool, ids: returned.extend(ids) or swap_in(pool, ids),
        )
        driver = check_against_the_plain_path(files[family], 7, n_ctx=400, n_parallel=3)
        assert returned and driver.executor.withdrawals

    def test_when_sampling_outlasts_its_time_slice(self, files, monkeypatch):
        monkeypatch.setattr(generation, "LONG_SLICE", 0)
        assert check_against_the_plain_path(files["qwen35"], 4).executor.withdrawals

    @pytest.mark.parametrize("family", ["llama", "qwen35"])
    def test_with_draft_tokens(self, files, family, monkeypatch):
        monkeypatch.setattr(StepCostModel, "of", lambda self, tokens: 1.0)
        monkeypatch.setattr(StepCostModel, "note", lambda self, *_: setattr(self, "level", 1e3))
        asked = []
        driver = check_against_the_plain_path(
            files[family], 5, draft_model=lambda ids: asked.append(1) or ids[-3:].tolist()
        )
        assert asked and driver.executor.steps_ahead

    @pytest.mark.parametrize(
        ("family", "stage"),
        [("llama", "prepare"), ("gemma3", "launch"), ("qwen35", "collect"), ("qwen35", "abort")],
    )
    def test_when_steps_fail(self, files, family, stage, monkeypatch):
        failures = []

        @contextmanager
        def faults(choose):
            owner, name = (Executor, "compute") if stage == "abort" else (ModelRunner, stage)
            real = getattr(owner, name)

            def unreliable(*arguments, **options):
                if choose.random() > (0.1 if stage == "abort" else 0.02):
                    return real(*arguments, **options)
                failures.append(stage)
                if stage == "abort":
                    return real(*arguments, **options) and False
                raise ComputeError("The device has failed.")

            with monkeypatch.context() as patch:
                patch.setattr(owner, name, unreliable)
                yield

        check_against_the_plain_path(files[family], 6, faults=faults)
        assert failures


@pytest.mark.parametrize("family", FAMILIES)
def test_a_nan_reaches_no_other_request(files, family, shortlists, tmp_path):
    model = poisoned(files[family], tmp_path / "nan.gguf")
    with Engine(model, n_ctx=1024, n_ubatch=32, overlap=True, **PATHS["ggml plain"]) as engine:
        check_nan_is_contained(engine)
        assert engine._model.loop.executor.steps_ahead


@pytest.mark.usefixtures("library_path", "shortlists")
@pytest.mark.parametrize("family", FAMILIES)
def test_no_state_gets_past_a_stop(files, family):
    """The cached tokens show how far the KV cache went, and the next answer that it is sound."""
    prompt, options, results = random_tokens(30), {"seed": 1, "ignore_eos": True}, []
    with Engine(files[family], lookup=False) as engine:
        longer = engine.generate(prompt, max_tokens=30, **options).tokens
    for overlap in False, True:
        with Engine(files[family], lookup=False, overlap=overlap) as engine:
            stop = lambda tokens, _: len(tokens) == 42  # noqa: E731
            stopped = engine.generate(prompt, stopping_criteria=stop, **options)
            after = engine.generate(prompt + longer, max_tokens=8, logprobs=1, **options)
            results.append((stopped.tokens, after.usage.cached_tokens, after.logprobs))
    assert results[0] == results[1] and results[0][:2] == (longer[:12], 41)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"repeat_penalty": 1.2}])
def test_steady_decoding_runs_ahead_and_wastes_no_step(files, shortlists, options):
    with stepped(files["llama"], overlap=True) as driver:
        prompts = [random_tokens(5, seed=seed) for seed in range(3)]
        stream = driver.engine.stream(prompts, max_tokens=40, seed=0, ignore_eos=True, **options)
        driver.drain()
        assert sum(len(chunk.tokens) for chunk in stream) == 120
        assert (driver.executor.steps_ahead, driver.executor.withdrawals) == (39, 0)


def test_an_end_token_launches_no_further_step(files):
    with stepped(files["llama"], overlap=True) as driver:
        stream = driver.engine.stream([5, 6], min_tokens=3, logit_bias={END: 100})
        driver.drain()
        assert len(list(stream)[-1].completion.tokens) == 3
        assert (driver.executor.steps_ahead, driver.executor.withdrawals) == (3, 0)


def test_the_next_step_leaves_the_window_that_a_repeated_prompt_needs(files):
    """The last token of this prompt moves the window off a page, and another request takes one."""
    prompt, cached = random_tokens(51), []
    for overlap in False, True:
        with stepped(files["gemma3"], overlap=overlap) as driver:
            streams = []
            for prompts in [prompt, random_tokens(16, seed=1)], prompt:
                streams.append(driver.engine.stream(prompts, max_tokens=3, ignore_eos=True))
                driver.drain()
            cached.append(list(streams[1])[-1].completion.usage.cached_tokens)
    assert cached == [50, 50]


def test_a_step_that_cannot_overlap_keeps_its_turn(files, monkeypatch):
    class Image:
        start, end, bidirectional, places, pad_token = 0, 2, False, (), 0

        def embed(self, salt):
            return np.zeros((2, SIZES["width"]), np.float32)

    by_image = property(lambda running: bool(running.request.image_spans))
    monkeypatch.setattr(RunningSequence, "step_kind", by_image)
    with stepped(files["llama"], overlap=True) as driver:
        streams = [driver.engine.stream([5, 6], max_tokens=30, ignore_eos=True)]
        driver.step(2)
        streams.append(driver.engine.stream([7, 8, 9], max_tokens=1))
        driver.loop._arrived[0].requests[0].image_spans = [Image()]
        driver.step(4)
        assert driver.scheduler.running == 1
        driver.drain()
        assert [sum(len(chunk.tokens) for chunk in stream) for stream in streams] == [30, 1]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_that_fits_starts_beside_a_launched_chunk(files, overlap):
    with stepped(files["llama"], overlap=overlap, n_ctx=256, n_ubatch=64) as driver:
        streams = [driver.engine.stream(random_tokens(160), max_tokens=9, ignore_eos=True)]
        driver.step()
        streams.append(driver.engine.stream(random_tokens(40, seed=1), max_tokens=9))
        driver.step()
        assert driver.scheduler.running == 2
        driver.drain()


@pytest.mark.usefixtures("library_path")
@pytest.mark.parametrize("overlap", [False, True])
def test_the_state_of_a_step_that_was_never_delivered_is_not_cached(files, overlap):
    prompt, options = random_tokens(60), {"max_tokens": 4, "temperature": 0, "logprobs": 1}
    with Engine(files["qwen35"], n_ubatch=16) as engine:
        expected = engine.generate(prompt, **options).logprobs
    with stepped(files["qwen35"], overlap=overlap, n_ubatch=16) as driver:
        streams, on_step = [driver.engine.stream(prompt, **options)], driver.executor.on_step
        driver.step()
        driver.executor.on_step = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError) as raised:
            driver.step()
        driver.scheduler.fail_all(raised.value)  # As the engine loop does.
        driver.executor.on_step = on_step
        streams.append(driver.engine.stream(prompt, **options))
        driver.drain()
        assert list(streams[1])[-1].completion.logprobs == expected


def test_the_cpu_alone_takes_the_plain_path(files):
    with loaded(files["llama"], device="none") as model:
        assert not isinstance(model.loop.executor, OverlapExecutor)


def random_chains(model, seed, count):
    choose = random.Random(seed)
    ranges = {"top_k": [1, 2, 40, 100], "top_p": [0, 0.5, 0.95, 1, 1], "min_p": [0, 0.05, 0.4]}
    ranges |= {"temperature": [0, 0.3, 0.8, 1, 3], "ignore_eos": [False, True]}
    for row in range(count):
        options = {name: choose.choice(values) for name, values in ranges.items()}
        context = SamplerContext(model.tokenizer, [], np.random.default_rng([seed, row]))
        yield SamplerChain(configure_samplers(model.plugins, options), context), context.random


@pytest.mark.parametrize("seed", range(3))
def test_the_batch_sampler_chooses_and_draws_as_each_chain_does(files, seed):
    numbers, sure = np.random.default_rng(seed), 0
    with loaded(files["llama"], device="none") as model:
        chains, generators = zip(*random_chains(model, seed, 60), strict=True)
    for _ in range(10):
        ids = numbers.permuted(np.tile(np.arange(128, dtype=np.int32), (len(chains), 1)), axis=1)
        logits = numbers.normal(0, 3, ids.shape).astype(np.float32)
        logits[::4] = logits[::4].round()  # With many ties.
        logits[ids == END] += 8
        forecasts = [chain.forecast() for chain in chains]
        predicted = (sampler := BatchSampler(forecasts, 128, 400))(logits, ids)
        for row, choice in enumerate(sampler.choices()):
            before = generators[row].bit_generator.state
            token = chains[row](logits[row][ids[row].argsort()])
            [alone] = RowSampler(forecasts[row])(logits[row, None], ids[row, None])
            assert (predicted[row] == alone == token) or (choice is None and row % 4 == 0)
            assert choice in (None, (token, generators[row].bit_generator.state != before))
            sure += choice is not None
    assert sure > 500


@pytest.mark.parametrize("border", ["top_p", "min_p", "draw"])
def test_the_batch_sampler_is_never_sure_of_what_rounding_could_change(files, border):
    """An option or the random number lies within a few roundings of a border between tokens."""
    numbers, ids, doubts = np.random.default_rng(0), np.arange(128, dtype=np.int32), 0
    with loaded(files["llama"], device="none") as model:
        for _ in range(150):
            logits = (numbers.normal(0, 2, 128) + numbers.choice([-900, 0, 30])).astype(np.float32)
            weights = np.exp(np.sort(logits)[::-1][:40] - np.float64(logits.max()))
            place, jitter = (
                numbers.integers(1, 6),
                1 + numbers.normal() * 10.0 ** numbers.integers(-9, -3),
            )
            options, uniform = {"top_p": 1, "min_p": 0, "temperature": 0.7}, 0.9999
            if border == "draw":
                tempered = weights ** (1 / 0.7)
                uniform = min(tempered[:place].sum() / tempered.sum() * jitter, uniform)
            else:
                share = weights[:place].sum() / weights.sum()
                options[border] = min(1, jitter * (share if border == "top_p" else weights[place]))
            fixed = SimpleNamespace(
                random=lambda u=uniform: u, bit_generator=SimpleNamespace(state=0)
            )
            context = SamplerContext(model.tokenizer, [], fixed)
            chain = SamplerChain(configure_samplers(model.plugins, options), context)
            (sampler := BatchSampler([chain.forecast()], 128, 400))(logits[None], ids[None])
            [choice] = sampler.choices()
            assert choice is None or choice.token == chain(logits)
            doubts += choice is None
    assert 50 < doubts < 150


@pytest.mark.parametrize(
    "options", [{"repeat_penalty": 1.1}, {"mirostat_mode": 2}, {"top_k": 0}, {"dynatemp_range": 1}]
)
def test_other_chains_give_no_forecast(files, options):
    with loaded(files["llama"], device="none") as model:
        context = SamplerContext(model.tokenizer, [], np.random.default_rng(0))
        assert SamplerChain(configure_samplers(model.plugins, options), context).forecast() is None
