"""Experts that are streamed from the file give the bits of a model in memory."""

import dataclasses
import os
import random
import shutil

import numpy as np
import pytest

from benchmarks.random_models import write_random_llama
from llamaloom.errors import ComputeError, ModelFileError
from llamaloom.memory.expert_slots import ExpertSlots
from llamaloom.tools.plan_report import placement_rows
from tests.conftest import SMALL
from tests.models import loaded, logits_of, random_tokens, run
from tests.runtime.test_scheduler import planned

pytestmark = pytest.mark.usefixtures("own_products")
TOKENS = random_tokens(90)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its 24 MiB of experts are in layers of two kinds."""
    path = tmp_path_factory.mktemp("streamed") / "model.gguf"
    write_random_llama(path, dataclasses.replace(SMALL, layers=12, experts=9), "Q4_K_M")
    return path


@pytest.fixture(scope="module")
def expected(path):
    return logits_of(path, TOKENS)


@pytest.mark.parametrize(("mib", "threads"), [(0, 1), (16, 2)])
def test_the_bits_are_those_of_a_model_in_memory(path, expected, mib, threads):
    choose = random.Random(mib)
    with loaded(path, expert_cache=mib, n_threads=threads) as model:
        assert len({p.stream.pool for p in model.runner.plan.weights.streams}) == 2
        done = 0
        while some := TOKENS[done : done + choose.choice([1, 1, 2, 5, 30])]:
            assert np.array_equal(run(model, some), expected[done : done + len(some)])
            done += len(some)


def test_a_batch_reads_each_expert_at_most_once_and_the_next_reads_only_the_rest(path):
    with loaded(path, expert_cache=18) as model:
        streams, cache = model.runner.plan.weights.streams, model.runner.experts
        whole = sum(p.tensor.nbytes for p in streams)
        run(model, TOKENS)
        assert 0.9 * whole < (first := cache.bytes_read) <= whole
        run(model, TOKENS, sequence=1)
        assert 0 < cache.bytes_read - first < 0.7 * whole


@pytest.mark.parametrize("error", [ModelFileError("The disk failed."), KeyboardInterrupt()])
def test_a_failed_read_ends_the_step_and_harms_no_later_one(path, expected, monkeypatch, error):
    with loaded(path, expert_cache=0, n_threads=2) as model:
        run(model, TOKENS[:10])
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(type(model.runner.experts), "_read", lambda *_: throw(error))
            run(model, TOKENS[10:])
        assert np.array_equal(run(model, TOKENS[10:]), expected[10:])


def throw(error):
    raise error


def test_the_file_may_be_deleted_but_not_overwritten(path, expected, tmp_path):
    shutil.copy(path, copy := tmp_path / "copy.gguf")
    os.link(copy, other_name := tmp_path / "link.gguf")
    with loaded(copy, expert_cache=0) as model:
        copy.unlink()
        assert np.array_equal(run(model, TOKENS[:10]), expected[:10])
        os.truncate(other_name, 1000)
        with pytest.raises(ModelFileError, match="has changed"):
            run(model, TOKENS[10:])


def test_by_default_they_are_streamed_only_if_memory_is_short(path):
    size = path.stat().st_size
    assert not planned(path, [], host={"free": int(1.2 * size)}).weights.streams
    plan = planned(path, [], host={"free": (free := int(0.7 * size))}, must_fit=True)
    assert 0.75 * free < plan.usage()[plan.cpu].weights <= 0.8 * free
    assert "streamed" in str(placement_rows(plan))
    with pytest.raises(ComputeError, match="does not fit"):
        planned(path, [], host={"free": size // 10}, must_fit=True)


def test_the_option_says_when_there_is_nothing_to_stream(small_file):
    assert (
        "--expert-cache has no effect" in planned(small_file, [], expert_cache=9).notes.warnings[0]
    )


def test_the_most_used_experts_stay_through_sweeps():
    policy, choose = ExpertSlots(layers=6, count=10, slots=20 + 12), random.Random(0)

    def misses(choices):
        missed = 0
        for layer in range(6):
            policy.use(experts := [10 * layer + expert for expert in choices])
            pinned = set(map(policy.slot, experts)) - {-1}
            for expert in [expert for expert in experts if policy.slot(expert) < 0]:
                slot = policy.admit(expert, pinned)
                assert slot not in pinned
                pinned.add(slot)
                missed += 1
            assert pinned == set(map(policy.slot, experts))
        return missed

    for _ in range(300):
        misses(range(10) if choose.random() < 0.3 else [3, 7, choose.choice([0, 1, 2, 4, 5])])
    misses(range(10))
    assert misses([3, 7]) == 0
