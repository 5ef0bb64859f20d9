"""A small request beside a long prompt, on a clock that only the model's steps move."""

from types import SimpleNamespace

import pytest

from llamaloom.engine import step_executor
from llamaloom.engine.requests.base import RequestGroup
from llamaloom.engine.scheduling import chunked_prefill
from llamaloom.runtime.base_runner import Cancelled
from tests.engine.test_batch_scheduler import DigestRequest, FakeRunner, SteppedScheduler

SECONDS_PER_TOKEN = 0.005


class Simulation(FakeRunner):
    """Small requests arrive within steps, which notice the abort flag after each token."""

    def __init__(self, monkeypatch, arrivals):
        super().__init__(1000, batch=512, parallel=16)
        self.now, self.aborted, self.arrivals = 0.0, False, list(arrivals)
        self.waiting, self.arrived, self.waits = {}, [], []
        self.abort_flag = SimpleNamespace(set=lambda on: setattr(self, "aborted", on))
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=lambda: self.now)
        monkeypatch.setattr(chunked_prefill, "time", clock)
        monkeypatch.setattr(step_executor, "time", clock)
        self.batch_scheduler = SteppedScheduler(self)

    def forward(self, batch, names):
        for _ in batch.tokens:
            self.now += SECONDS_PER_TOKEN
            if self.arrivals and self.now >= self.arrivals[0]:
                self.waiting[small := DigestRequest([2] * 8, 1)] = self.arrivals.pop(0)
                self.arrived.append(RequestGroup([small]))
                self.batch_scheduler.interrupt_long_prefill_for(self.arrived[-1])
            if self.aborted:
                raise Cancelled
        return super().forward(batch, names)

    def read_long_prompt(self, pieces=1):
        prompts = [DigestRequest([3 + n] * (3000 // pieces), 1) for n in range(pieces)]
        self.batch_scheduler.add(RequestGroup(prompts))
        while not all(prompt.ended for prompt in prompts):
            self.batch_scheduler.step()
            while self.arrived:
                self.batch_scheduler.add(self.arrived.pop())
            for small in [one for one in self.waiting if one.ended]:
                self.waits.append(self.now - self.waiting.pop(small))
        assert all(prompt.seen == prompt.expected() for prompt in prompts)


def test_a_long_prompt_that_is_alone_runs_in_whole_batches(monkeypatch):
    (simulation := Simulation(monkeypatch, [])).read_long_prompt()
    assert [len(batch.tokens) for batch in simulation.batches] == [512] * 5 + [440]


@pytest.mark.parametrize("gap", [0.3, 1.9, 5.5, 7.0])
def test_small_requests_wait_under_a_second_and_cost_a_long_prompt_little(monkeypatch, gap):
    simulation = Simulation(monkeypatch, [gap * number for number in range(1, 100)])
    simulation.read_long_prompt()
    assert len(simulation.waits) >= 2 and max(simulation.waits) < 0.8
    assert simulation.now < 1.25 * 3000 * SECONDS_PER_TOKEN


def test_a_call_of_many_prompts_makes_way_as_one_long_prompt_does(monkeypatch):
    (simulation := Simulation(monkeypatch, [1.0])).read_long_prompt(pieces=10)
    assert len(simulation.waits) == 1 and simulation.waits[0] < 0.8
