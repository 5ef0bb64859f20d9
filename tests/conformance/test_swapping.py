"""Cached recurrent states and sliding windows go to host memory, and come back unchanged."""

import random

import numpy as np
import pytest

from benchmarks.random_models import write_random_model
from llamaloom import Engine
from tests import shapes
from tests.checkpoints import relative_error
from tests.conformance.conftest import CPU
from tests.conformance.test_logits import LIMIT
from tests.models import first_logits, random_tokens
from tests.nan import BAD, poisoned

SIZES = {"n_ctx": 4096, "n_ubatch": 32, "n_parallel": 1}
VARIANTS = {"flash": {}, "plain": {"flash_attn": False}, "some layers": {"n_gpu_layers": 3}}


@pytest.fixture(scope="module", params=["qwen35", "gemma4"])
def forgetful(request, tmp_path_factory):
    settings = shapes.TINY_HYBRID if request.param == "qwen35" else shapes.TINY_WINDOWED
    path = tmp_path_factory.mktemp("forgetful") / "model.gguf"
    write_random_model(path, request.param, settings, "F16")
    return path


def swapped(engine):
    table = engine._model.runner.pages
    return (table.state_pool or table.windows).swapped


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_prefix_from_host_memory_gives_what_it_gave_before(forgetful, gpus, variant):
    prompts = [random_tokens(length, seed=length) for length in (203, 150, 176)]
    with Engine(forgetful, **CPU) as cpu:
        expected = [first_logits(cpu, [*prompt, 5, 6]) for prompt in prompts]
    with Engine(forgetful, **gpus.options | SIZES | VARIANTS[variant]) as engine:
        saved = [bytes(engine.save_state(prompt)) for prompt in prompts]
        assert swapped(engine)
        assert [bytes(engine.save_state(prompt)) for prompt in prompts] == saved
        for prompt in prompts:
            answer = engine.generate([*prompt, 5, 6], max_tokens=1)
            assert answer.usage.cached_tokens == len(prompt) - 1
        for prompt, wanted in zip(prompts, expected, strict=True):
            assert relative_error(first_logits(engine, [*prompt, 5, 6]), wanted) < LIMIT


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_disk_cache_fills_a_full_pool(forgetful, gpus, variant, tmp_path):
    prompts = [random_tokens(length, seed=length) for length in (203, 150, 176)]
    options = gpus.options | SIZES | VARIANTS[variant] | {"cache_dir": tmp_path}
    with Engine(forgetful, **options) as engine:
        answers = engine.generate(prompts, max_tokens=9, ignore_eos=True)
    with Engine(forgetful, **options) as engine, Engine(forgetful, **CPU) as cpu:
        for prompt, answer in zip(prompts, answers, strict=True):
            longer = prompt + answer.tokens
            assert engine.generate(longer, max_tokens=1).usage.cached_tokens == len(longer) - 1
            assert relative_error(first_logits(engine, longer), first_logits(cpu, longer)) < LIMIT


def test_a_saved_state_loads_into_a_full_pool(forgetful, gpus):
    prompt = random_tokens(200)
    with Engine(forgetful, **CPU) as cpu:
        state, expected = cpu.save_state(prompt), first_logits(cpu, [*prompt, 5])
    with Engine(forgetful, **gpus.options | SIZES) as engine:
        engine.generate([random_tokens(150, seed=n) for n in (1, 2)], max_tokens=1)
        engine.load_state(state)
        engine.generate(random_tokens(260, seed=3), max_tokens=1)
        assert engine.generate([*prompt, 5], max_tokens=1).usage.cached_tokens == 199
        assert relative_error(first_logits(engine, [*prompt, 5]), expected) < LIMIT


@pytest.mark.parametrize(("cache_ram", "drafts"), [(0, False), (1, True), (64, False)])
def test_chats_that_take_turns_get_the_cpus_answers(forgetful, gpus, cache_ram, drafts):
    choose, options = random.Random(cache_ram), {"n_parallel": 2, "cache_ram": cache_ram}
    if drafts:  # They are rejected, so a state must outlast the step that reads it.
        options["draft_model"] = lambda _: [11, 12]
    chats = [random_tokens(choose.randrange(60, 200), seed=n) for n in range(5)]
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with Engine(forgetful, **gpus.options | SIZES | options) as engine:
        drafted = 0
        for _ in range(3):
            choose.shuffle(chats)
            chats = [chat + choose.choices(range(9, 300), k=3) for chat in chats]
            answers = engine.generate(chats, **greedy)
            drafted += sum(answer.usage.drafted_tokens for answer in answers)
            chats = [chat + answer.tokens for chat, answer in zip(chats, answers, strict=True)]
        assert bool(engine._model.runner.plan.kv_cache.swap_bytes) == bool(cache_ram)
    assert bool(drafted) == drafts
    if cache_ram == 64:
        assert all(one.usage.cached_tokens >= one.usage.prompt_tokens - 4 for one in answers)
    with Engine(forgetful, **CPU) as cpu:
        for chat in chats:
            rows = cpu.intermediates(chat[:-1], "logits")["logits"][-6:]
            rows[:, list(cpu._model.tokenizer.end_tokens)] = -np.inf
            assert (rows.max(1) - rows[range(6), chat[-6:]]).max() < LIMIT * rows.max()


def test_a_nan_is_found_in_host_memory_too(forgetful, gpus, tmp_path):
    with Engine(poisoned(forgetful, tmp_path / "nan.gguf"), **gpus.options | SIZES) as engine:
        runner = engine._model.runner
        engine.generate([*range(10, 50), BAD, 9], max_tokens=0)
        table = runner.pages
        pool = table.state_pool or table.windows
        pool._swap_out([block for block in pool._physical if block or pool is table.windows])
        pages, states = runner.kv_cache.scrub(table)
        assert (states if table.state_pool else pages) & pool.swapped.keys()
        assert not runner.kv_cache.scrub(table)[0]
