"""Models that forget: their memory stays small, and is still reused."""

import random

import pytest

from llamaloom import Engine
from tests.architectures.families import prepared
from tests.models import loaded, random_tokens


def test_layers_with_a_window_hold_only_that(tmp_path):
    _, path = prepared("mistral with a window", tmp_path)
    sizes = []
    for context in 2048, 65536:
        with loaded(path, n_ctx=context, n_parallel=1, n_ubatch=64) as model:
            sizes.append(model.runner.plan.window_slots)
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
