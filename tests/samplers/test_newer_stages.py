"""DRY, XTC, top-n-sigma, dynamic temperature and the ends, against plain arithmetic."""

import ctypes
import math
import random
import statistics

import numpy as np
import pytest

from llamaloom.hookspecs import Candidates, SamplerContext
from llamaloom_samplers.choice import AdaptiveP, Temperature
from llamaloom_samplers.dry import Dry
from llamaloom_samplers.ending import IgnoreEnd, MinLength
from llamaloom_samplers.shape import ExcludeTop, TailFree, TopNSigma, Typical
from llamaloom_samplers.truncation import MinP, TopP
from tests.tokenizers_.helpers import load, small_bpe

TOKENIZER = small_bpe(control=["<|im_end|>"], eos_token_id=257)
PROBABILITIES = [0.05, 0.4, 0.15, 0.3, 0.1]


def after(sampler, logits, *, history=(), ranked=False, tokenizer=TOKENIZER, min_keep=0):
    """Each token that is left, with its logit."""
    stage = sampler.start(
        SamplerContext(tokenizer, history, np.random.default_rng(0), None, min_keep)
    )
    given = Candidates(np.arange(len(logits)), np.array(logits, np.float32))
    given = given.rank() if ranked else given
    given.logits.flags.writeable = False
    left = stage(given)
    return {t: v for t, v in zip(left.ids.tolist(), left.logits.tolist(), strict=True) if v > -1e38}


@pytest.mark.parametrize("ranked", [False, True])
def test_stages_that_go_by_the_distribution(ranked):
    logits = [*map(math.log, PROBABILITIES), -math.inf]
    floor = max(logits) - 1.5 * statistics.pstdev(logits[:-1])
    kept = after(TopNSigma(top_n_sigma=1.5), logits, ranked=ranked)
    assert kept.keys() == {t for t, logit in enumerate(logits) if logit >= floor} == {1, 2, 3}

    for threshold, left in (0.12, {0, 2, 4}), (0.35, {0, 1, 2, 3, 4}), (0, {0}):
        sampler = ExcludeTop(xtc_probability=1, xtc_threshold=threshold)
        assert after(sampler, logits, ranked=ranked).keys() == left

    entropy = -sum(p * math.log(p) for p in PROBABILITIES)
    temperature = 0 + 1.5 * (entropy / math.log(5)) ** 2
    sampler = Temperature(temperature=0.5, dynatemp_range=1, dynatemp_exponent=2)
    scaled = after(sampler, logits, ranked=ranked)
    assert scaled[1] - scaled[0] == pytest.approx(math.log(8) / temperature, rel=1e-5)


def test_xtc_strikes_as_often_as_it_is_told():
    context = SamplerContext(None, (), np.random.default_rng(0))
    stage = ExcludeTop(xtc_probability=0.3).start(context)
    given = Candidates(np.arange(2), np.array([1, 0], np.float32))
    assert sum(len(stage(given).ids) == 1 for _ in range(2000)) == pytest.approx(600, abs=60)


@pytest.mark.parametrize("seed", range(40))
def test_dry_penalizes_each_token_by_the_longest_repetition_that_it_extends(seed):
    choose = random.Random(seed)
    text = "".join(choose.choices("aaabbc:", k=choose.randrange(60)))
    breakers, allowed = choose.choice([[], [":"], ["cb", ":"]]), choose.randint(1, 3)
    last_n = choose.choice([-1, 20])
    recent = text if last_n < 0 else text[-last_n:]
    expected = dict.fromkeys(range(258), 0.0)
    for letter in set("abc:") - set(breakers):
        lengths = [
            n
            for n in range(allowed, len(recent))
            if recent[-n:] + letter in recent
            and not any(b in recent[-n - len(b) + 1 :] for b in breakers)
        ]
        expected[TOKENIZER.encode(letter)[0]] = (
            -0.8 * 1.5 ** (max(lengths) - allowed) if lengths else 0
        )
    sampler = Dry(
        dry_multiplier=0.8,
        dry_base=1.5,
        dry_allowed_length=allowed,
        dry_penalty_last_n=last_n,
        dry_sequence_breakers=breakers,
    )
    assert after(sampler, [0] * 258, history=TOKENIZER.encode(text)) == pytest.approx(expected)


def test_dry_stays_finite_on_an_endless_repetition():
    left = after(Dry(dry_multiplier=1e-3), [0] * 258, history=[65] * 5000)
    assert -1e38 < left[65] < -1e30


@pytest.mark.parametrize("ranked", [False, True])
def test_an_end_waits_for_the_minimum_length_or_for_ever(ranked):
    assert 257 not in after(IgnoreEnd(ignore_eos=True), [0] * 258, ranked=ranked)
    history = [1, 2, 3]
    stage = MinLength(min_tokens=2).start(SamplerContext(TOKENIZER, history, None))
    for possible in False, False, True:
        left = stage(Candidates(np.array([5, 257]), np.zeros(2, np.float32), ranked))
        assert (257 in left.ids[left.logits > -np.inf]) == possible
        history.append(5)


@pytest.mark.peer
@pytest.mark.parametrize("seed", range(5))
def test_they_agree_with_llama_cpp(corpus, seed):
    import llama_cpp as c

    path, numbers = corpus / "vocabs" / "ggml-vocab-gpt-2.gguf", np.random.default_rng(seed)
    tokenizer, peer = load(path), c.Llama(str(path), vocab_only=True, verbose=False)
    history = numbers.choice(tokenizer.encode(" a a a b b:"), 80).tolist()
    logits = numbers.normal(size=400).astype(np.float32) * 3
    breakers = (ctypes.c_char_p * 1)(b":")
    arguments = [0.8, 1.75, 2, 1000, breakers, 1]
    if len(c.llama_sampler_init_dry.argtypes) == 8:
        arguments.insert(0, 1000)
    pairs = [
        (TopNSigma(top_n_sigma=1.2), c.llama_sampler_init_top_n_sigma(1.2)),
        (
            ExcludeTop(xtc_probability=1, xtc_threshold=0.02),
            c.llama_sampler_init_xtc(1, 0.02, 1, 0),
        ),
        (Temperature(dynatemp_range=0.5), c.llama_sampler_init_temp_ext(0.8, 0.5, 1)),
        (
            Dry(dry_multiplier=0.8, dry_sequence_breakers=[":"]),
            c.llama_sampler_init_dry(peer._model.vocab, *arguments),
        ),
    ]
    for ours, theirs in pairs:
        for token in history:
            c.llama_sampler_accept(theirs, token)
        data = (c.llama_token_data * 400)(*[(t, v, 0) for t, v in enumerate(logits.tolist())])
        array = c.llama_token_data_array(data, 400, -1, False)
        c.llama_sampler_apply(theirs, ctypes.byref(array))
        expected = {d.id: d.logit for d in array.data[: array.size] if d.logit > -1e38}
        left = after(ours, logits, history=history, tokenizer=tokenizer)
        shift = max(left.values()) - max(expected.values())
        assert {t: v - shift for t, v in left.items()} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "sampler", [TopP(top_p=0.1), MinP(min_p=0.9), Typical(typical_p=0.1), TailFree(tfs_z=0.01)]
)
def test_min_keep_leaves_enough(sampler):
    logits = np.log(PROBABILITIES)
    assert len(after(sampler, logits)) < 3 == len(after(sampler, logits, min_keep=3))
    assert len(after(sampler, logits, min_keep=9)) == 5


@pytest.mark.parametrize("target", [0.15, 0.3])
def test_adaptive_p_holds_the_mean_probability_near_its_target(target):
    context = SamplerContext(TOKENIZER, [], np.random.default_rng(0))
    stage, logits = AdaptiveP(adaptive_target=target).start(context), np.log(PROBABILITIES)
    drawn = [stage(Candidates(np.arange(5), logits.astype(np.float32))).ids[0] for _ in range(999)]
    assert np.take(PROBABILITIES, drawn).mean() == pytest.approx(target, abs=0.03)
