"""The batch scheduler on a KV cache of plain values, against each request worked out alone."""

import functools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from llamaloom.engine.batch_scheduler import BatchScheduler
from llamaloom.engine.requests.base import Request, RequestGroup
from llamaloom.engine.step_executor import StepExecutor
from llamaloom.memory import PAGE_SIZE, PageTable, PreparedBatch
from llamaloom.runtime.base_runner import Cancelled
from llamaloom.runtime.planning.plan import CacheUnits, KVCachePlan, ModelTraits


def digest(tokens, start=0):
    return functools.reduce(lambda h, token: (31 * h + token + 1) % 1_000_003, tokens, start)


class FakeRunner:
    """A cell holds its token and a state its digest. A result is the digest of what a row sees."""

    def __init__(self, pages, *, parallel=4, batch=24, recurrent=False, kept=1000, faults=None):
        self.pages = PageTable(pages, states=2 * parallel + 3 if recurrent else 0)
        cache = KVCachePlan(None, prefix_cache_bytes=kept, units=CacheUnits(page=1, state=1))
        model = ModelTraits("digest", None, causal=True)
        self.plan = SimpleNamespace(
            model=model, kv_cache=cache, max_sequences=parallel, max_batch_tokens=batch
        )
        self.plan.uses_gpus, self.spreads_nan, self.scales = False, False, None
        self.abort_flag = SimpleNamespace(set=lambda _: None)
        self.cells, self.states = np.full((pages, PAGE_SIZE), -1), {0: 0}
        self.plan.signature = SimpleNamespace(shares_memory=False)
        self.batches, self._faults = [], faults

    def forward(self, batch, names):
        assert len(batch.tokens) <= self.plan.max_batch_tokens
        step = PreparedBatch(batch, self.pages)
        for source, target in step.copies:
            self.cells[target] = self.cells[source]
        self.cells.reshape(-1)[step.cells()] = batch.tokens
        if self._faults and self._faults.random() < 0.05:
            step.undo(self.pages)
            raise Cancelled
        results = {}
        for index, (_, rows, pages) in enumerate(step.members):
            held = self.cells[pages].reshape(-1).tolist()
            results |= {row: digest(held[: batch.positions[row] + 1]) for row in rows}
            if self.pages.recurrent:
                state = digest([batch.tokens[r] for r in rows], self.states[step.old_states[index]])
                assert state == results[rows[-1]]
                self.states[step.new_states[index]] = state
        step.commit(self.pages)
        self.batches.append(batch)
        return [np.array([results[row] for row in batch.outputs])]


class SteppedScheduler(BatchScheduler):
    """A scheduler with the executor that runs its steps."""

    def __init__(self, runner):
        super().__init__(runner)
        self.step = StepExecutor(runner, self).step


class DigestRequest(Request):
    slices = 0
    """How often it is suspended for each token."""

    def __init__(self, prompt, count, cache_salt=None):
        super().__init__(list(prompt), range(len(prompt) - 1, len(prompt)))
        self.prompt, self.count, self.cache_salt = list(prompt), count, cache_salt
        self.seen, self.reused, self.ended = [], [], 0

    def start(self, reused):
        self.reused.append(reused)

    def on_outputs(self, position, results):
        self.seen += results[0].tolist()
        self.slices_left = self.slices
        self.resume(0)

    def resume(self, seconds):
        self.suspended, self.slices_left = self.slices_left > 0, self.slices_left - 1
        if not self.suspended and len(self.seen) < self.count:
            self.tokens.append(self.seen[-1] % 3)
            self.output_positions = range(len(self.tokens) - 1, len(self.tokens))

    def finish(self):
        self.ended += 1

    def expected(self):
        tokens, seen = list(self.prompt), []
        for _ in range(self.count):
            seen.append(digest(tokens))
            tokens.append(seen[-1] % 3)
        return seen


def add(batch_scheduler, *requests):
    batch_scheduler.add(group := RequestGroup(requests))
    return group


def drain(batch_scheduler):
    for _ in range(20_000):
        if batch_scheduler.idle:
            return
        batch_scheduler.step()
    raise AssertionError("the scheduler makes no progress")


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_no_request_is_lost_or_sees_anothers_tokens_and_no_page_leaks(seed, recurrent):
    choose = random.Random(seed)
    pages = choose.choice([10, 14, 60])
    runner = FakeRunner(pages, recurrent=recurrent, kept=choose.choice([0, 5, 99]), faults=choose)
    batch_scheduler, groups, texts = SteppedScheduler(runner), [], [[0]]
    for _ in range(60):
        requests = []
        for _ in range(choose.randint(1, 3)):
            start = choose.choice(texts)[: choose.randint(1, 100)]
            prompt = (start + choose.choices(range(3), k=choose.choice([0, 0, 5, 40])))[:100]
            requests.append(
                DigestRequest(prompt, choose.randint(1, 60), choose.choice([None, None, 1]))
            )
            requests[-1].slices = 3 * (len(texts) % 4 == 0)
            texts.append(requests[-1].tokens)
        groups.append(add(batch_scheduler, *requests))
        for _ in range(choose.randrange(40)):
            batch_scheduler.step()
        if choose.random() < 0.15:
            choose.choice(groups[-4:]).cancel()
    drain(batch_scheduler)
    for group in groups:
        assert list(group) == []
        for request in group.requests:
            length = len(request.seen) if group.cancelled else request.count
            assert (request.seen, request.ended) == (request.expected()[:length], 1)
    assert batch_scheduler.preemptions or pages == 60
    assert any(
        request.reused[0] for group in groups for request in group.requests if request.reused
    )
    batch_scheduler.kv_cache_manager.prefix_cache.clear()
    assert (runner.pages.num_free_pages, runner.pages.states.used) == (pages, 1)


def test_a_suspended_request_holds_up_no_other():
    batch_scheduler, slow, quick = (
        SteppedScheduler(FakeRunner(60)),
        DigestRequest([1, 2], 2),
        DigestRequest([2, 1], 20),
    )
    slow.slices = 100
    add(batch_scheduler, slow)
    batch_scheduler.step()
    add(batch_scheduler, quick)
    for _ in range(20):
        batch_scheduler.step()
    assert (quick.seen, len(slow.seen)) == (quick.expected(), 1)
    drain(batch_scheduler)
    assert slow.seen == slow.expected()


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_shared_prefix_runs_once_and_only_within_a_cache_salt(recurrent):
    runner = FakeRunner(40, parallel=8, recurrent=recurrent)
    batch_scheduler, start = SteppedScheduler(runner), [1, 2] * 35
    choices = [DigestRequest([*start, 0], 5) for _ in range(3)]
    others = [
        DigestRequest([*start[:50], 0, 0, 0], 5),
        DigestRequest([*start, 0], 5, cache_salt="other"),
    ]
    add(batch_scheduler, *choices, *others)
    drain(batch_scheduler)
    assert [request.reused for request in choices + others] == [[0], [70], [70], [50], [0]]


def test_a_long_prefill_stalls_no_decode_and_no_short_prefill():
    batch_scheduler = SteppedScheduler(FakeRunner(200))
    add(batch_scheduler, answer := DigestRequest([0], 50))
    batch_scheduler.step()
    add(batch_scheduler, long := DigestRequest([1] * 2000, 1))
    batch_scheduler.step()
    add(batch_scheduler, short := DigestRequest([2] * 8, 1))
    batch_scheduler.step()
    assert (len(answer.seen), len(short.seen), len(long.seen)) == (3, 1, 0)


def test_a_short_prompt_beside_a_long_one_waits_for_no_whole_batch(monkeypatch):
    monkeypatch.setattr(
        "llamaloom.engine.scheduling.chunked_prefill._CHUNK_SECONDS", 0
    )  # As on a slow machine.
    batch_scheduler = SteppedScheduler(runner := FakeRunner(400, batch=512))
    runner.plan.uses_gpus = False
    add(batch_scheduler, long := DigestRequest([1] * 3000, 1))
    batch_scheduler.step()
    add(batch_scheduler, short := DigestRequest([2] * 30, 1))
    steps_until(batch_scheduler, lambda: short.ended)
    batch_scheduler.step()
    assert [len(batch.tokens) for batch in runner.batches] == [512, 32, 32, 512]
    drain(batch_scheduler)
    assert (long.seen, short.seen) == (long.expected(), short.expected())


def test_a_small_group_does_not_wait_for_all_of_a_large_one():
    batch_scheduler = SteppedScheduler(FakeRunner(200, parallel=2))
    large = add(batch_scheduler, *(DigestRequest([n], 3) for n in range(50)))
    batch_scheduler.step()
    add(batch_scheduler, small := DigestRequest([99], 3))
    while not small.ended:
        batch_scheduler.step()
    assert sum(request.ended for request in large.requests) <= 4


class Watched(RequestGroup):
    """It counts how often the scheduler looks at any group."""

    looks = 0

    def __getattribute__(self, name):
        Watched.looks += 1
        return super().__getattribute__(name)

    def __hash__(self):
        Watched.looks += 1
        return id(self)


@pytest.mark.parametrize("shared", [0, 40])
def test_the_work_on_a_queue_grows_in_step_with_it(shared):
    def looks(count):
        batch_scheduler, Watched.looks = SteppedScheduler(FakeRunner(200)), 0
        groups = [Watched([DigestRequest([1] * shared + [n], 2)]) for n in range(count)]
        for group in groups:
            batch_scheduler.add(group)
        for group in groups[::-1]:
            batch_scheduler.step()
            group.cancel()
        drain(batch_scheduler)
        assert all(group.requests[0].ended == 1 for group in groups)
        return Watched.looks

    assert looks(3000) < 12 * looks(300)


def test_a_waiting_request_that_fails_to_finish_fails_only_its_group():
    batch_scheduler, bad = SteppedScheduler(FakeRunner(200)), DigestRequest([1], 3)
    bad.finish = lambda: 1 / 0
    (failing := add(batch_scheduler, bad, DigestRequest([2], 3))).cancel()
    add(batch_scheduler, good := DigestRequest([3], 3))
    drain(batch_scheduler)
    assert (failing.left, good.seen) == (0, good.expected())
    with pytest.raises(ZeroDivisionError):
        list(failing)


def test_the_least_recently_used_prefix_goes_first():
    batch_scheduler = SteppedScheduler(FakeRunner(8))
    reused = []
    for token in (0, 1, 0, 2, 0, 1):
        add(batch_scheduler, request := DigestRequest([token] * 48, 1))
        drain(batch_scheduler)
        reused += request.reused
    assert reused == [0, 0, 47, 0, 47, 16]


def test_a_supply_of_requests_that_read_other_results_stalls_no_decode():
    batch_scheduler = SteppedScheduler(FakeRunner(200))
    add(batch_scheduler, answer := DigestRequest([0], 10))
    others = [DigestRequest([n, n], 1) for n in range(500)]
    for other in others:
        other.output_names = ("embeddings",)
    add(batch_scheduler, *others)
    for _ in range(20):
        batch_scheduler.step()
    assert answer.ended


def test_finished_requests_keep_only_their_share_of_pages():
    runner = FakeRunner(200, kept=6)
    add(batch_scheduler := SteppedScheduler(runner), *(DigestRequest([n], 64) for n in range(4)))
    drain(batch_scheduler)
    assert runner.pages.allocator.used == 6 + 4  # And the latest.


def test_scheduling_computes_nothing_and_the_executor_runs_what_was_scheduled():
    scheduler = BatchScheduler(runner := FakeRunner(200, batch=24))
    add(scheduler, decode := DigestRequest([0], 2), prefill := DigestRequest([1] * 100, 1))
    scheduler.admit()
    output = scheduler.schedule()
    counts = {one.request: count for one, count in output.num_scheduled_tokens.items()}
    assert counts == {decode: 1, prefill: 23} and not output.draft_tokens
    assert not runner.batches and runner.pages.num_free_pages == 200
    StepExecutor(runner, scheduler).execute(output)
    assert [batch.tokens for batch in runner.batches] == [[0] + [1] * 23]
    assert decode.seen == decode.expected()[:1]


def steps_until(batch_scheduler, condition, most=5000):
    for count in range(most):
        if condition():
            return count
        batch_scheduler.step()
    raise AssertionError("it did not come about")


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    ("groups", "cache_salt"),
    [(1, "a"), (1, "b"), (4, "b"), (40, "b")],
    ids=lambda value: str(value),
)
def test_a_small_request_starts_at_once_beside_one_that_has_every_slot(
    groups, cache_salt, recurrent
):
    batch_scheduler = SteppedScheduler(FakeRunner(400, recurrent=recurrent))
    large = [DigestRequest([n], 200, "a") for n in range(max(groups, 4))]
    for requests in [large] if groups == 1 else [[request] for request in large]:
        add(batch_scheduler, *requests)
    steps_until(batch_scheduler, lambda: len(large[3].seen) == 5)
    add(batch_scheduler, small := DigestRequest([7, 7], 3, cache_salt))
    assert (
        steps_until(batch_scheduler, lambda: small.ended) == 3 + recurrent
    )  # Its prompt is cut once.
    drain(batch_scheduler)
    assert all(request.seen == request.expected() for request in large)
    assert batch_scheduler.preemptions == 1


def test_separate_groups_of_one_salt_do_not_preempt_each_other():
    batch_scheduler = SteppedScheduler(FakeRunner(400))
    for n in range(12):
        add(batch_scheduler, DigestRequest([n], 20))
        batch_scheduler.step()
    drain(batch_scheduler)
    assert batch_scheduler.preemptions == 0


def test_salts_get_equal_shares_however_many_groups_they_make():
    batch_scheduler = SteppedScheduler(FakeRunner(400, parallel=6))
    for n in range(20):
        add(batch_scheduler, DigestRequest([n], 100, "many calls"))
    batch_scheduler.step()
    add(batch_scheduler, *(DigestRequest([n], 100, "one call") for n in range(20)))
    batch_scheduler.step()
    running = Counter(one.request.cache_salt for one in batch_scheduler._running)
    assert running == {"many calls": 3, "one call": 3}


@pytest.mark.parametrize("cache_salt", [None, "other"])
def test_small_prompts_pass_one_that_waits_for_pages_and_cannot_starve_it(cache_salt):
    batch_scheduler = SteppedScheduler(FakeRunner(20))
    add(batch_scheduler, first := DigestRequest([0] * 100, 60))
    batch_scheduler.step()
    add(batch_scheduler, large := DigestRequest([1] * 290, 5))
    small = []
    while not first.ended:  # They overlap, so the pool is never empty.
        add(batch_scheduler, request := DigestRequest([2, len(small)], 15, cache_salt))
        small.append(request)
        assert steps_until(batch_scheduler, lambda: small[-1].seen) <= 2 or first.ended
        steps_until(batch_scheduler, lambda: len(small[-1].seen) == 8 or first.ended)
    assert len(small) > 5 and not large.seen
    assert steps_until(batch_scheduler, lambda: large.reused) <= 1
    drain(batch_scheduler)
    assert all(request.seen == request.expected() for request in (first, large, *small))


def test_a_small_request_gets_pages_from_a_group_that_fills_the_kv_cache():
    batch_scheduler = SteppedScheduler(FakeRunner(21, parallel=8))
    add(batch_scheduler, *(large := [DigestRequest([n] * 50, 200) for n in range(4)]))
    steps_until(batch_scheduler, lambda: len(large[3].seen) == 1)
    add(batch_scheduler, small := DigestRequest([9] * 20, 2))
    assert steps_until(batch_scheduler, lambda: small.ended) <= 3
    drain(batch_scheduler)
    assert all(request.seen == request.expected() for request in large)


@pytest.mark.parametrize("seed", range(8))
def test_no_request_starves_under_a_load_that_never_lets_up(seed):
    choose, batch_scheduler = random.Random(seed), SteppedScheduler(FakeRunner(16))

    def send(longest):
        cache_salt, count = choose.choice("abc"), choose.choice([1, 1, 6])
        prompts = [choose.choices(range(3), k=choose.randint(1, longest)) for _ in range(count)]
        return add(
            batch_scheduler,
            *(DigestRequest(one, choose.randint(1, 30), cache_salt) for one in prompts),
        )

    load, watched = [send(10) for _ in range(6)], []
    for step in range(6000):
        load = [group if group.left else send(10) for group in load]
        if step % 40 == 0 and step < 200:
            watched.append(send(220))
        batch_scheduler.step()
        if step > 200 and not any(group.left for group in watched):
            break
    assert all(
        request.seen == request.expected() for group in watched for request in group.requests
    )
