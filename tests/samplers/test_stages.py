"""Each stage against probabilities worked out by hand, or against a plain implementation."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from llamaloom.hookspecs import Candidates, SamplerContext
from llamaloom_samplers.choice import Draw, Greedy, Temperature
from llamaloom_samplers.mirostat import Mirostat
from llamaloom_samplers.penalties import Penalties
from llamaloom_samplers.shape import TailFree, Typical
from llamaloom_samplers.truncation import MinP, TopK, TopP

PROBABILITIES = [0.1, 0.4, 0.2, 0.3]


def start(sampler, history=()):
    return sampler.start(SamplerContext(None, history, np.random.default_rng(0)))


def candidates(logits, *, ranked=False):
    """Read-only, so that a stage that writes to its input fails."""
    result = Candidates(np.arange(len(logits)), np.array(logits, np.float32))
    result = result.rank() if ranked else result
    result.ids.flags.writeable = result.logits.flags.writeable = False
    return result


def plain_ranking(logits):
    values = logits.tolist()
    return sorted((i for i, v in enumerate(values) if v > -math.inf), key=lambda i: -values[i])


def awkward_logits(size):
    generator = np.random.default_rng(size)
    normal = generator.normal(size=size).astype(np.float32) * 3
    yield normal
    yield normal.round()
    yield np.sort(normal)
    yield np.zeros(size, np.float32)
    yield np.where(np.arange(size) % 1024 == 0, normal + 20, normal)
    for finite in (3, size // 2):
        yield np.where(generator.permutation(size) < finite, normal, -np.inf).astype(np.float32)


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Greedy(greedy=True), {1: 1}),
        (TopK(top_k=1), {1: 1}),
        (TopK(top_k=3), {1: 4, 2: 2, 3: 3}),
        (TopK(top_k=9), {0: 1, 1: 4, 2: 2, 3: 3}),
        (TopP(top_p=0), {1: 1}),
        (TopP(top_p=0.69), {1: 4, 3: 3}),
        (TopP(top_p=0.71), {1: 4, 2: 2, 3: 3}),
        (TopP(top_p=0.999999), {0: 1, 1: 4, 2: 2, 3: 3}),
        (MinP(min_p=0.49), {1: 4, 2: 2, 3: 3}),
        (MinP(min_p=0.51), {1: 4, 3: 3}),
        (MinP(min_p=1), {1: 1}),
        (Temperature(temperature=0.5), {0: 1, 1: 16, 2: 4, 3: 9}),
        (Temperature(temperature=0), {1: 1}),
        (Temperature(temperature=-1), {1: 1}),
        (Temperature(temperature=1e-320), {0: 0, 1: 1, 2: 0, 3: 0}),
        (Temperature(temperature=1e300), {0: 1, 1: 1, 2: 1, 3: 1}),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("error")
def test_probabilities_after_a_stage(sampler, weights, ranked):
    result = start(sampler)(candidates(np.log(PROBABILITIES) + 5, ranked=ranked))
    total = sum(weights.values())
    expected = {token: weight / total for token, weight in weights.items()}
    actual = dict(zip(result.ids.tolist(), result.probabilities(), strict=True))
    assert actual == pytest.approx(expected, abs=1e-6)
    order = (-result.logits if result.ranked else result.ids).tolist()
    assert order == sorted(order)


@pytest.mark.parametrize(
    "sampler",
    [
        Penalties(),
        Penalties(repeat_penalty=2, repeat_last_n=0),
        Greedy(),
        TopK(top_k=0),
        TopK(top_k=-1),
        TopP(top_p=1),
        MinP(min_p=0),
        Temperature(temperature=1),
    ],
    ids=repr,
)
def test_a_stage_that_is_off_does_not_run(sampler):
    assert start(sampler) is None


@pytest.mark.parametrize("size", [300, 1024, 2047, 20_011])
def test_top_k_agrees_with_a_full_sort(size):
    for logits in awkward_logits(size):
        ranking = plain_ranking(logits)
        for k in (1, 40, 200, size - 1):
            assert start(TopK(top_k=k))(candidates(logits)).ids.tolist() == ranking[:k]


@pytest.mark.parametrize("size", [301, 20_011])
@pytest.mark.parametrize("p", [0.1, 0.95, 0.9999])
def test_top_p_agrees_with_a_full_sort(size, p):
    for logits in awkward_logits(size):
        weights = [math.exp(logit) for logit in logits.tolist()]
        kept, missing = [], p * math.fsum(weights)
        for token in plain_ranking(logits):
            if missing > 0:
                kept.append(token)
                missing -= weights[token]
        assert start(TopP(top_p=p))(candidates(logits)).ids.tolist() == kept


def test_greedy_takes_the_lowest_id_of_equals():
    assert start(Greedy(greedy=True))(candidates([0, 2, 2])).ids.tolist() == [1]


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repeat_penalty": 2}, [2, -4, 0.5, 3, -np.inf]),
        ({"frequency_penalty": 0.5}, [3.5, -3, 0.5, 3, -np.inf]),
        ({"presence_penalty": -1}, [5, -1, 2, 3, -np.inf]),
        ({"repeat_penalty": 2, "frequency_penalty": 1, "presence_penalty": 1}, [0, -7, -1.5, 3]),
        ({"frequency_penalty": 1, "repeat_last_n": 3}, [4, -3, 0, 3, -np.inf]),
    ],
)
def test_penalties(options, expected, ranked):
    stage = start(Penalties(**options), history=[0, 1, 1, 2, 4])
    result = stage(candidates([4, -2, 1, 3, -np.inf][: len(expected)], ranked=ranked))
    assert not result.ranked
    assert result.logits.tolist() == expected


@pytest.mark.parametrize(("window", "expected"), [(64, -64), (-1, -100)])
def test_penalties_follow_the_history_as_it_grows(window, expected):
    history = []
    stage = start(Penalties(frequency_penalty=1, repeat_last_n=window), history)
    assert stage(candidates([0, 0])).logits.tolist() == [0, 0]
    history += [1] * 100
    assert stage(candidates([0, 0])).logits.tolist() == [0, expected]


def test_penalties_skip_tokens_that_an_earlier_stage_dropped():
    stage = start(Penalties(presence_penalty=1), history=[0, 2, 3, 9])
    remaining = candidates([0] * 5).take(np.array([1, 3, 4]), ranked=False)
    assert stage(remaining).logits.tolist() == [0, -1, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("penalty", [1e-320, 1e308])
def test_extreme_penalties_keep_logits_finite(penalty):
    result = start(Penalties(repeat_penalty=penalty), history=[0, 1])(candidates([9, -9]))
    assert np.isfinite(result.logits).all()


def test_the_draw_follows_the_probabilities():
    stage, draws = start(Draw()), 20_000
    given = candidates([-np.inf, *np.log(PROBABILITIES), -np.inf])
    counts = np.bincount([stage(given).ids.item() for _ in range(draws)], minlength=6)
    assert counts[0] == counts[5] == 0
    expected = draws * np.array(PROBABILITIES)
    # Chi-square with 3 degrees of freedom passes 16.27 once in a thousand.
    assert ((counts[1:5] - expected) ** 2 / expected).sum() < 16.27


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize("mass", [0.1, 0.5, 0.9])
def test_typical_keeps_what_transformers_keeps(mass, ranked):
    import torch
    from transformers import TypicalLogitsWarper

    logits = np.random.default_rng(0).normal(size=200).astype(np.float32) * 2
    expected = TypicalLogitsWarper(mass)(None, torch.tensor(logits)[None])[0].isfinite().nonzero()
    kept = start(Typical(typical_p=mass))(candidates(logits, ranked=ranked))
    assert sorted(kept.ids) == expected[:, 0].tolist()


@pytest.mark.parametrize(("z", "kept"), [(0.0, 1), (0.8, 2), (0.97, 3)])
def test_tail_free_cuts_where_the_curve_flattens(z, kept):
    """The second differences are 0.05, 0.1, 0.04 and 0.01, which add up to 25, 75, 95 and 100%."""
    logits = np.log([0.49, 0.28, 0.12, 0.06, 0.04, 0.03])
    assert start(TailFree(tfs_z=z))(candidates(logits)).ids.tolist() == list(range(kept))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", [2, 5])
def test_mirostat_holds_the_surprise_at_its_target(version, target):
    zipf = np.arange(1, 2001) ** -1.1
    tokenizer = SimpleNamespace(vocabulary=SimpleNamespace(tokens=zipf))
    context = SamplerContext(tokenizer, [], np.random.default_rng(0))
    stage = Mirostat(mirostat_mode=version, mirostat_tau=target).start(context)
    drawn = [stage(candidates(np.log(zipf), ranked=True)).ids.item() for _ in range(1500)][300:]
    # The surprise is measured among the tokens that were kept, which is near the draws' entropy.
    shares = np.unique(drawn, return_counts=True)[1] / len(drawn)
    assert -(shares * np.log2(shares)).sum() == pytest.approx(target, abs=0.35)


def test_a_line_break_may_be_spared_its_penalty():
    context = SamplerContext(SimpleNamespace(encode=lambda _: [1]), [0, 1], None)
    stage = Penalties(presence_penalty=1, penalize_nl=False).start(context)
    assert stage(candidates([0, 0, 0])).logits.tolist() == [-1, 0, 0]
