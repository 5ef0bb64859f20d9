"""An agent's chats compute hardly more than their new tokens, whatever the model remembers."""

import functools
import json
import logging

import numpy as np
import pytest

from llamaloom import Engine
from tests.memory.agent import TOOLS, WRITERS, Agent, template, tiny_model
from tests.models import first_logits, random_tokens

QWEN, GEMMA, GPT_OSS, MINISTRAL, GLM = WRITERS
FAMILIES = {"dense": "qwen3", "hybrid": "qwen35", "windowed": "gemma3"}
SPELLINGS = [
    lambda arguments: json.dumps(arguments, indent=2, sort_keys=True),
    lambda arguments: json.dumps(arguments, separators=(",", ":")).replace(".", "\\u002e"),
    lambda arguments: dict(reversed((arguments | {"line": float(arguments["line"])}).items())),
]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    @functools.cache
    def path(kind):
        sizes = {"sliding_window": 64} if kind == "windowed" else {}
        return tiny_model(FAMILIES[kind], tmp_path_factory.mktemp(kind), **sizes)

    def start(kind, name, **options):
        return Engine(path(kind), chat_template=template(name), n_threads=1, **options)

    return start


def waste(agent):
    return [computed - new for computed, new in zip(agent.computed, agent.new, strict=True)]


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        *((kind, name, {}) for kind in FAMILIES for name in WRITERS),
        ("hybrid", GPT_OSS, {"overlap": True, "n_ubatch": 100}),
        ("hybrid", GEMMA, {"lookup": True}),
        ("windowed", GPT_OSS, {"overlap": True, "lookup": False}),
        ("windowed", QWEN, {"n_parallel": 1, "n_ubatch": 100}),
    ],
)
def test_a_random_task_computes_its_new_tokens_with_a_cold_runs_bits(start, kind, name, options):
    with start(kind, name, **options) as engine:
        agent = Agent(engine, name, seed=f"{kind} {name} {options}")
        system, respell = agent.say("system", 1300), agent.random.choice(SPELLINGS)
        for _ in range(2):
            messages = [system]
            for _ in range(2):
                messages.append(agent.say("user", 5, 60))
                for _ in range(agent.random.randint(1, 2)):
                    messages += agent.call(messages, respell=respell)
                    if agent.random.random() < 0.3:
                        agent.answer([agent.say("system", 20), agent.say("user", 9)], tools=None)
                messages.append(agent.answer(messages))
    assert sum(agent.computed) <= 1.05 * sum(agent.new)
    # The first side request may diverge within gpt-oss's own header, which has no checkpoint.
    assert sorted(waste(agent))[-2] < 32
    for index in -1, agent.random.randrange(len(agent.prompts)):
        with start(kind, name) as cold:
            logits = first_logits(cold, agent.prompts[index])
        assert np.array_equal(logits, agent.first_logits[index])


@pytest.mark.parametrize(("kind", "name"), [("hybrid", QWEN), ("windowed", GEMMA)])
def test_a_task_with_a_restart_at_every_turn_loses_nothing(start, kind, name, tmp_path):
    def restarted(ask, messages):
        with start(kind, name, cache_dir=tmp_path) as agent.engine:
            return ask(messages)

    with start(kind, name) as cold:
        agent = Agent(cold, name)
        system = agent.say("system", 700)
        for _ in range(2):
            messages = [system]
            for _ in range(2):
                messages.append(agent.say("user", 5, 60))
                messages += restarted(agent.call, messages)
                messages.append(restarted(agent.answer, messages))
        assert np.array_equal(first_logits(cold, agent.prompts[-1]), agent.first_logits[-1])
    assert sum(agent.computed) <= 1.05 * sum(agent.new)
    # The first side request may diverge within gpt-oss's own header, which has no checkpoint.
    assert sorted(waste(agent))[-2] < 32


def test_a_long_chat_keeps_its_system_prompts_state_on_a_small_disk(start, tmp_path):
    with start("hybrid", QWEN, cache_dir=tmp_path, cache_disk=2) as engine:
        agent = Agent(engine, QWEN)
        system = agent.say("system", 100)
        messages = [system, agent.say("user", 40)]
        messages += agent.call(messages)
        for seed in range(12):  # Other prompts fill the disk several times between its turns.
            engine.generate(random_tokens(800, seed=seed), max_tokens=1)
            agent.answer(messages)
    with start("hybrid", QWEN, cache_dir=tmp_path) as agent.engine:
        agent.answer([system, agent.say("user", 9)])
    assert waste(agent)[-1] < 16


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_long_task_and_side_requests_evict_no_checkpoint_that_matters(start, kind):
    # Like a large model under the default limit, it has room for a dozen or so.
    with start(kind, QWEN, n_parallel=4, n_ubatch=128, n_ctx=16384) as engine:
        runner = engine._model.runner
        for _ in range(runner.pages.states.free - 14):
            runner.pages.states.take()
        agent = Agent(engine, QWEN)
        system = agent.say("system", 200)
        messages = [system, agent.say("user", 150)]
        messages += [agent.answer(messages), agent.say("user", 150)]
        for step in range(14):
            messages += agent.call(messages, result=(30, 60))
            for _ in range(10 if step == 7 else 0):
                agent.answer([agent.say("system", 9), agent.say("user", 9)], tools=None)
        messages += [agent.answer(messages), agent.say("user", 9)]
        agent.answer(messages)
        assert agent.new[-1] > 1000  # The template has rewritten the whole loop.
        agent.answer([system, agent.say("user", 9)])
    assert max(waste(agent)) < 32


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_surprise_costs_at_most_the_tokens_since_a_fallback(start, kind):
    with start(kind, QWEN) as engine:
        agent = Agent(engine, QWEN)
        rules, question = agent.words(1800), agent.say("user", 9)
        for folder in "abc":  # The third finds a checkpoint where the first two parted.
            system = {"role": "system", "content": f"{rules} {folder} {agent.words(200)}"}
            agent.answer([system, question])
    assert agent.computed[0] > 2500 and waste(agent)[1] < 1024 and waste(agent)[2] < 16


@pytest.mark.parametrize("name", [QWEN, GEMMA], ids=["tools first", "system prompt first"])
def test_the_system_prompt_or_the_tools_are_reused_when_the_other_changes(start, name):
    with start("hybrid", name) as engine:
        agent = Agent(engine, name)
        system, question = agent.say("system", 100), agent.say("user", 9)
        agent.answer([system, question])
        agent.answer([system, question], tools=TOOLS[::-1])
        agent.answer([agent.say("system", 100), question])
    assert waste(agent)[2 if name == QWEN else 1] < 16


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_call_that_comes_back_with_a_default_costs_only_its_end(start, kind):
    with start(kind, QWEN) as engine:
        agent = Agent(engine, QWEN)
        messages = [agent.say("user", 9)]
        messages += agent.call(messages, respell=lambda given: {"all": False} | given, size=400)
        agent.answer(messages)
    assert agent.new[1] < 300 and waste(agent)[1] < 64


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_text_that_is_appended_to_the_last_message_costs_only_itself(start, kind):
    with start(kind, GLM) as engine:
        agent = Agent(engine, GLM)
        messages = [agent.say("user", 9)]
        messages += agent.call(messages, result=(400, 400))
        agent.answer(messages)
        messages[-1]["content"] += "\n\nSummarize the chat."
        agent.answer(messages)
    assert waste(agent)[2] < 16


@pytest.mark.parametrize("limited", [False, True])
def test_by_default_a_side_request_cannot_cut_a_chat_that_exceeds_cache_ram(
    start, limited, monkeypatch
):
    with start("dense", QWEN, **{"cache_ram": 2048} if limited else {}) as engine:
        plan = engine._model.runner.plan.kv_cache
        monkeypatch.setitem(vars(plan), "prefix_cache_bytes", 20 * plan.units.page)
        agent = Agent(engine, QWEN)
        messages = [agent.say("user", 300)]
        messages += agent.call(messages)
        agent.answer([agent.say("user", 9)], tools=None)
        agent.answer(messages)
    assert (waste(agent)[2] > 300) if limited else (waste(agent)[2] == 0)


def test_the_log_says_where_a_prompt_left_the_cache_and_has_none_of_its_text(start, caplog):
    def line(messages, **options):
        caplog.clear()
        agent.answer(messages, **options)
        [record] = [record for record in caplog.records if record.name == "llamaloom.cache"]
        total, computed = len(agent.prompts[-1]), agent.computed[-1]
        summary = f"prompt of {total} tokens: {total - computed} cached, {computed} to compute. "
        assert record.getMessage().startswith(summary)
        return record.getMessage().removeprefix(summary), total - agent.new[-1], waste(agent)[-1]

    caplog.set_level(logging.DEBUG, "llamaloom.cache")
    with start("hybrid", QWEN) as engine:
        agent = Agent(engine, QWEN)
        messages = [agent.say("system", 50), agent.say("user", 50)]
        assert line(messages)[0] == "Nothing was cached in memory."
        assert line(messages)[0] == "All of it has run before."
        messages += agent.call(messages)
        said, at, _ = line(messages)
        assert said == (
            f"It goes past the end of what is cached at token {at}, in message 2 (assistant)."
        )
        messages[3]["content"] = messages[3]["content"][:99] + " secret"
        said, at, again = line(messages)
        assert said == (
            f"It differs from what is cached at token {at}, in message 3 (tool). "
            f"{again} run again, because the last checkpoint is at token {at - again}."
        )
        assert ", in the tools." in line(messages, tools=TOOLS[:1])[0]
    with start("dense", QWEN, cache_ram=1) as engine:
        agent = Agent(engine, QWEN, seed=1)
        for chat in messages, [agent.say("system", 1000), messages[1]], messages[1:]:
            agent.answer(chat)
        assert line(messages)[0].startswith("What was cached has been evicted at token")
