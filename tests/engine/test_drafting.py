"""Speculation changes no answer, and is done only as far as it pays."""

import collections
import itertools
import random
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from llamaloom import Engine, Llama, llama_cpp
from llamaloom.engine.speculative.cost_model import StepCostModel
from llamaloom.engine.speculative.speculator import Speculator
from llamaloom.errors import InputError
from llamaloom.llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llamaloom_samplers.prompt_lookup import longest_match
from tests.architectures.families import prepared
from tests.cli import llamaloom
from tests.models import first_logits, random_tokens, requantized, rewritten

GREEDY = {"temperature": 0, "max_tokens": 48, "ignore_eos": True}
PROMPTS = [random_tokens(count, seed=count) for count in (3, 14, 16, 33, 50)]


@pytest.fixture
def eager(monkeypatch):
    """Drafts seem to cost nothing, so that the clock decides nothing."""
    monkeypatch.setattr(StepCostModel, "of", lambda self, tokens: 1.0)
    monkeypatch.setattr(StepCostModel, "note", lambda self, *_: setattr(self, "level", 1e3))


def oracle(answers, *, wrong=0.0, seed=0):
    """A drafter that knows what follows each prompt, and spoils a share of it."""
    chance = random.Random(seed)

    def draft(ids):
        ids = ids.tolist()
        rest = next((whole[len(ids) :] for whole in answers if whole[: len(ids)] == ids), [])
        return [token if chance.random() >= wrong else 7 for token in rest]

    return draft


def wholes(prompts, answers):
    return [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]


def drafted(answers):
    usages = [answer.usage for answer in answers]
    return sum(u.accepted_tokens for u in usages), sum(u.drafted_tokens for u in usages)


def check_the_same(path, options, **load):
    """Alone and together, with drafts that are partly wrong. No page or state is left held."""
    with Engine(path, lookup=False, **load) as engine:
        plain = engine.generate(PROMPTS, **options)
    draft = oracle(wholes(PROMPTS, plain), wrong=0.2)
    with Engine(path, draft_model=draft, lookup=False, **load) as engine:
        answers = [engine.generate(prompt, **options) for prompt in PROMPTS]
        answers += engine.generate(PROMPTS, **options)
        engine._model.loop.batch_scheduler.kv_cache_manager.prefix_cache.clear()
        table = engine._model.runner.pages
        assert (table.allocator.used, table.states.used) == (0, 1)
    for answer, expected in zip(answers, plain * 2, strict=True):
        assert (answer.text, answer.tokens) == (expected.text, expected.tokens)
        assert (answer.finish_reason, answer.logprobs) == (
            expected.finish_reason,
            expected.logprobs,
        )
    right, tried = drafted(answers)
    assert 0 < right < tried
    return plain


@pytest.mark.usefixtures("eager", "own_products")
class TestTheSameAnswer:
    @pytest.mark.parametrize(
        "options",
        [
            {"logprobs": 2},
            {"temperature": 0.9, "seed": 3, "repeat_penalty": 1.2},
            {"temperature": 1.0, "seed": 4, "mirostat_mode": 2},
            {"regex": r"([a-e]{3}, and then ){9}", "ignore_eos": False},
            {"json_schema": {"type": "array", "items": {"enum": ["one two", 3]}, "minItems": 9}},
        ],
        ids=["greedy", "sampled", "mirostat", "forced text", "schema"],
    )
    def test_for_each_way_to_sample(self, any_file, options):
        check_the_same(any_file, GREEDY | {"ignore_eos": "json_schema" not in options} | options)

    def test_with_a_stop_string_within_a_draft(self, any_file):
        with Engine(any_file, lookup=False) as engine:
            texts = [one.text for one in engine.generate(PROMPTS, **GREEDY)]
        stop = [text[20:23] for text in texts]
        assert {a.finish_reason for a in check_the_same(any_file, GREEDY | {"stop": stop})} == {
            "stop"
        }

    def test_when_the_pool_is_short_and_the_context_ends(self, any_file):
        check_the_same(any_file, GREEDY | {"max_tokens": -1}, n_ctx=120, n_ubatch=12)

    def test_with_a_shift_of_the_context(self, tiny_file):
        check_the_same(tiny_file, GREEDY | {"max_tokens": 90, "context_shift": True}, n_ctx=64)

    def test_with_windows(self, tmp_path):
        check_the_same(prepared("gemma3", tmp_path)[1], GREEDY | {"logprobs": 0})

    def test_from_a_draft_model(self, any_file, tmp_path):
        rough = requantized(any_file, tmp_path / "rough.gguf", lambda _: "F16")
        options = GREEDY | {"temperature": 0.3, "seed": 1}
        with Engine(any_file, lookup=False) as engine:
            plain = engine.generate(PROMPTS, **options)
        with Engine(any_file, draft_model=rough, lookup=False, n_ubatch=32) as engine:
            answers = [engine.generate(PROMPTS[4], **options), *engine.generate(PROMPTS, **options)]
        # A new engine, because which steps have drafts depends on the steps before them.
        with Engine(any_file, draft_model=any_file, lookup=False, n_ubatch=32) as engine:
            right, tried = drafted([engine.generate(PROMPTS[4], **GREEDY)])
        assert [one.tokens for one in answers] == [one.tokens for one in [plain[4], *plain]]
        assert right == tried > 30 and 0 < drafted(answers)[0] < drafted(answers)[1]

    def test_in_the_next_turn_from_what_was_cached(self, any_file):
        with Engine(any_file, lookup=False) as engine:
            first = engine.generate(PROMPTS[3], **GREEDY)
            more = PROMPTS[3] + first.tokens + [5, 6]
            expected = first_logits(engine, more)
        draft = oracle(wholes([PROMPTS[3]], [first]), wrong=0.3)
        with Engine(any_file, draft_model=draft) as engine:
            engine.generate(PROMPTS[3], **GREEDY)
            assert np.array_equal(first_logits(engine, more), expected)


@pytest.mark.usefixtures("eager")
def test_sampled_tokens_keep_the_models_distribution(tiny_file):
    """The third token, after a draft of the likeliest ones, against the exact probabilities."""
    prompt, count = PROMPTS[0], 1500

    def chances(engine, tokens):
        logits = first_logits(engine, tokens)
        best = np.argsort(-logits)[:3]
        weights = np.exp(logits[best] - logits.max())
        return zip(best.tolist(), weights / weights.sum(), strict=True)

    with Engine(tiny_file, lookup=False) as engine:
        paths, likeliest = {(): 1.0}, {}
        for _ in range(3):
            before, paths = paths, {}
            for path, chance in before.items():
                for token, own in chances(engine, prompt + list(path)):
                    likeliest.setdefault(path, token)
                    paths[(*path, token)] = chance * own

    def draft(ids):
        return [likeliest[tuple(ids[len(prompt) :].tolist())]]

    options = {"temperature": 1, "top_k": 3, "top_p": 1, "min_p": 0, "max_tokens": 3}
    with Engine(tiny_file, draft_model=draft, lookup=False) as engine:
        answers = engine.generate(prompt, n=count, seed=0, **options)
    seen = collections.Counter(tuple(answer.tokens) for answer in answers)
    expected = np.array(list(paths.values()), np.float64)
    assert 0.25 * count < drafted(answers)[0] < drafted(answers)[1]
    assert (
        stats.chisquare([seen[p] for p in paths], count * expected / expected.sum()).pvalue > 1e-3
    )


def simulated(engine, monkeypatch, slope):
    """The clock is replaced by one for which a further token costs `slope` steps."""
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)  # A draft costs 1% of a step.
    monkeypatch.setattr("llamaloom.engine.speculative.drafter.time", clock)
    costs, note = engine._model.loop.batch_scheduler.speculator.costs, StepCostModel.note
    monkeypatch.setattr(costs, "note", lambda n, _: note(costs, n, 100 + 100 * slope * (n - 1)))


@pytest.mark.parametrize(
    ("wrong", "slope", "least", "most"),
    [(0.0, 0.05, 8, 16), (0.3, 0.15, 1, 5), (1.0, 0.15, 0, 0.03), (0.1, 1.0, 0, 0.05)],
)
def test_a_drafts_length_follows_success_and_cost(
    tiny_file, monkeypatch, wrong, slope, least, most
):
    options = GREEDY | {"max_tokens": 300}
    with Engine(tiny_file, lookup=False) as engine:
        draft = oracle(wholes(PROMPTS[:1], [engine.generate(PROMPTS[0], **options)]), wrong=wrong)
    with Engine(tiny_file, draft_model=draft, lookup=False) as engine:
        simulated(engine, monkeypatch, slope)
        usage = [engine.generate(PROMPTS[0], **options).usage for _ in range(2)][-1]
    assert least <= usage.drafted_tokens / (300 - usage.accepted_tokens) <= most


def test_a_drafter_that_does_not_pay_is_seldom_asked(tiny_file):
    calls = []
    with Engine(
        tiny_file, draft_model=lambda ids: calls.append(ids) or [7], lookup=False
    ) as engine:
        engine.generate(PROMPTS[0], **GREEDY | {"max_tokens": 600})
    assert 0 < len(calls) < 150 and calls[0].dtype == np.intc


def test_costs_are_learned_through_drift_and_noise():
    costs, chance = StepCostModel(), np.random.default_rng(0)
    for step in range(1500):
        tokens = int(chance.choice([1, 1, 2, 3, 4, 6, 8, 12, 16]))
        drift = (1 + 0.3 * np.sin(step / 100)) * chance.lognormal(0, 0.08)
        costs.note(tokens, 0.03 * max(1, 0.25 * tokens) * drift * (1 + 5 * (step % 50 == 0)))
    assert [costs.of(n) for n in (1, 4, 8, 16)] == pytest.approx([1, 1, 2, 4], rel=0.15)


def test_the_longest_match_is_that_of_a_plain_search():
    chance = random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices("abc", [9, 3, 1], k=chance.randint(1, 60)))
        matches = [
            (length, end)
            for end in range(1, len(text))
            for length in range(1, min(end, 24) + 1)
            if text[end - length : end] == text[-length:]
        ]
        assert longest_match(text)[::-1] == max(matches, default=(0, 0))


@pytest.mark.usefixtures("eager", "own_products")
def test_lookup_is_the_default_and_quotes_in_few_steps(smollm_f16):
    words = (
        "The lighthouse keeper climbed forty-one steps each evening to wind the brass clockwork."
    )
    prompt = f"{words}\n{words}\nThe lighthouse"
    with Engine(smollm_f16, n_ctx=256) as engine:
        answer = engine.generate(prompt, temperature=0, max_tokens=14)
        plain = engine.generate(prompt, temperature=0, max_tokens=14, draft_max=0)
    assert answer.text == plain.text and answer.text in words
    assert answer.usage.accepted_tokens >= 11 and plain.usage.drafted_tokens == 0


@pytest.mark.usefixtures("eager", "own_products")
def test_drafts_change_no_answer_when_requests_are_preempted(any_file):
    with Engine(any_file, lookup=False) as engine:
        plain = engine.generate(PROMPTS, **GREEDY)
    draft = oracle(wholes(PROMPTS, plain), wrong=0.2)
    with Engine(any_file, draft_model=draft, lookup=False, n_ctx=256, n_parallel=8) as engine:
        answers = engine.generate(PROMPTS * 2, **GREEDY)
        assert engine._model.loop.batch_scheduler.preemptions
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain] * 2
    right, tried = drafted(answers)
    assert 0 < right < tried


def test_lookup_is_on_unless_batches_change_bits(any_file):
    for options in {}, {"kernels": False}, {"kernels": False, "lookup": True}:
        with Engine(any_file, **options) as engine:
            speculator = engine._model.loop.batch_scheduler.speculator
            assert isinstance(speculator, Speculator) == (options != {"kernels": False})


@pytest.mark.usefixtures("eager")
def test_a_static_cache_drafts(tiny_file, tmp_path):
    with Engine(tiny_file, lookup=False) as engine:
        tokens = engine.generate(PROMPTS[1], **GREEDY).tokens
    triples = {(a, b): c for a, b, c in zip(tokens, tokens[1:], tokens[2:], strict=False)}
    records = (struct.pack("<7i", a, b, -1, -1, 1, c, 9) for (a, b), c in triples.items())
    (path := tmp_path / "static.bin").write_bytes(b"".join(records))
    with Engine(tiny_file, lookup=False, lookup_cache_static=path) as engine:
        answer = engine.generate(PROMPTS[1], **GREEDY)
    assert answer.tokens == tokens and answer.usage.accepted_tokens > 24


def test_a_draft_of_another_vocabulary_is_refused(tiny_file, smollm_f16, minilm, tmp_path):
    with Engine(tiny_file) as engine:
        tokens = list(engine._model.tokenizer.vocabulary.tokens)
    tokens[40], tokens[41] = tokens[41], tokens[40]
    swapped = rewritten(tiny_file, tmp_path / "d.gguf", keys={"tokenizer.ggml.tokens": tokens})
    for path, reason in (swapped, "token 40 is"), (smollm_f16, "49,152 tokens"), (minilm, "'bert'"):
        with pytest.raises(InputError, match=f"vocabularies differ: .*{reason}"):
            Engine(tiny_file, draft_model=path)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("result", [None, [1.5], [10**6], [[1]], ZeroDivisionError()])
def test_a_failing_drafter_ends_only_its_request(tiny_file, result):
    def draft(ids):
        if ids[0] != 9:
            return []
        if isinstance(result, Exception):
            raise result
        return result

    with Engine(tiny_file, draft_model=draft, lookup=False) as engine:
        other = engine.stream([8, 8], **GREEDY)
        with pytest.raises((InputError, ZeroDivisionError), match=r"draft_model|^$"):
            engine.generate([9, 9], **GREEDY)
        assert len(list(other)[-1].completion.tokens) == 48


@pytest.mark.usefixtures("eager")
def test_llama_and_the_drop_in_take_a_drafter(tiny_file):
    lookup, calls = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=2), []
    for ids, expected in ([1, 2, 3, 1, 2, 3, 1, 2, 3], [1, 2]), ([1, 2, 3], []), ([4, 4], [4]):
        assert lookup(np.array(ids, np.intc)).tolist() == expected
    texts = set()
    for kind in Llama, llama_cpp.Llama:
        for draft in None, lambda ids: calls.append(1) or lookup(ids):
            with kind(str(tiny_file), draft_model=draft, verbose=False) as llama:
                texts.add(llama("ab ab ab", **GREEDY)["choices"][0]["text"])
    assert len(texts) == 1 and calls


def test_the_command_drafts(tiny_file):
    flags = "run", "-m", tiny_file, "-p", "Hi", "-n", 200, "--temp", 0, "--ignore-eos"
    plain = llamaloom(*flags, "--no-lookup")
    done = llamaloom(*flags, "-md", tiny_file, "--draft-max", 4, "--draft-p-min", 0.8)
    assert done.stdout == plain.stdout and "draft tokens accepted" not in plain.stderr
    assert "draft tokens accepted" in done.stderr and "--draft-p-min has no effect" in done.stderr


@pytest.mark.usefixtures("eager")
def test_drafts_on_workers_follow_the_cpus_answer(small_file, workers):
    with Engine(small_file, rpc=workers, n_ctx=256, draft_model=small_file) as engine:
        answer = engine.generate(PROMPTS[2], **GREEDY)
    with Engine(small_file) as engine:
        scores = engine.generate(PROMPTS[2] + answer.tokens, max_tokens=0, prompt_logprobs=1)
    assert answer.usage.accepted_tokens > 24
    assert all(one.top[0][1] - one.logprob < 0.02 for one in scores.prompt_logprobs[-48:])
