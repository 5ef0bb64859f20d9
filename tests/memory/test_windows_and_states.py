"""Models that forget: their memory stays small, and is still reused."""

import random

import numpy as np
import pytest

from llamaloom import Engine
from tests.architectures.families import prepared
from tests.models import loaded, random_tokens


def test_layers_with_a_window_hold_only_that(tmp_path):
    _, path = prepared("mistral with a window", tmp_path)
    sizes = []
    for context in 2048, 65536:
        with loaded(path, n_ctx=context, n_parallel=1, n_ubatch=64) as model:
            sizes.append(model.runner.plan.kv_cache.window_cells)
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "mamba2", "lfm2"])
def test_a_chats_next_turn_does_not_reread_its_history(name, tmp_path):
    _, path = prepared(name, tmp_path)
    messages = [{"role": "user", "content": "The fox jumps. " * 30}]
    with Engine(path, n_ctx=2048) as engine, Engine(path, n_ctx=2048) as other:
        for _ in range(3):
            read = len(engine.tokenize(messages, add_generation_prompt=False))
            engine.chat(messages, max_tokens=60, ignore_eos=True, temperature=0)
            # As when a template leaves the reasoning out, the history differs from the answer.
            messages += [
                {"role": "assistant", "content": "Yes"},
                {"role": "user", "content": "A dog"},
            ]
            answer = engine.chat(messages, max_tokens=8, temperature=0)
            assert answer.usage.cached_tokens >= read - 1
        assert answer.tokens == other.chat(messages, max_tokens=8, temperature=0).tokens


@pytest.mark.parametrize("seed", range(3))
def test_crowded_windows_give_the_answers_of_a_quiet_engine(seed, tmp_path):
    _, path = prepared("gemma3", tmp_path)
    numbers, stem = random.Random(seed), random_tokens(300, seed=seed)
    prompts = [
        stem[: numbers.randrange(1, 300)] + random_tokens(numbers.randrange(60), seed=n)
        for n in range(24)
    ]
    options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    with Engine(path, n_ctx=1024, n_parallel=3, n_ubatch=32) as engine:
        found = [answer.tokens for answer in engine.generate(prompts, **options)]
    for prompt, tokens in list(zip(prompts, found, strict=True))[::3]:
        with Engine(path, n_ctx=1024) as quiet:
            logits = quiet.intermediates(prompt + tokens[:-1], "logits")["logits"][
                len(prompt) - 1 :
            ]
        logits[:, [0, 2]] = -1e9
        assert (logits.max(1) - logits[range(40), tokens]).max() < 0.01


def test_a_window_that_is_no_shorter_than_the_context_is_none(tmp_path):
    _, path = prepared("phi3 with a window", tmp_path, sliding_window=262144)
    with loaded(path) as model:
        assert (model.runner.plan.kv_cache.window, model.runner.pages.windows) == (0, None)
    _, path = prepared("mistral with a window", tmp_path, sliding_window=512)
    for context, window in (512, 0), (513, 512):
        with loaded(path, n_ctx=context) as model:
            assert model.runner.plan.kv_cache.window == window


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("phi3 with a window", {"sliding_window": 262144}),
        ("mistral with a window", {"sliding_window": 256}),
        ("gemma3", {"sliding_window": 256}),
        ("qwen35", {}),
        ("mamba2", {}),
    ],
)
def test_every_pool_counts_against_cache_ram(name, sizes, tmp_path):
    def touched(count):
        """The bytes of the pools that were ever written, after so many different prompts."""
        with Engine(path, n_ctx=32768, cache_ram=1) as engine:
            for seed in range(count):
                engine.generate(prompt := random_tokens(200, seed=seed), max_tokens=2)
            assert engine.generate(prompt, max_tokens=1).usage.cached_tokens == 199
            pool = engine._model.runner.kv_cache
            data = [tensor.data for own in pool._tensors.values() for tensor in own]
            return sum(256 * np.resize(d, (d.size // 256, 256)).any(1).sum() for d in data)

    _, path = prepared(name, tmp_path, **sizes)
    assert touched(60) <= 2 * touched(1) + (1 << 20)
