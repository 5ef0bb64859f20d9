import random
import subprocess
import sys

import numpy as np
import pytest

from llamaloom.errors import ContextOverflowError, InputError, LlamaloomWarning
from llamaloom.memory import Batch
from llamaloom.runtime.base_runner import Cancelled
from llamaloom.runtime.graph.compiler import GraphCompiler
from tests.checkpoints import relative_error
from tests.models import PATHS, loaded, logits_of, random_tokens, run


@pytest.mark.parametrize("path", PATHS)
def test_mixed_sequences_give_the_logits_that_each_gives_alone(tiny_file, path):
    """Sequences grow and shrink at random, so their pages interleave and are reused."""
    choose = random.Random(0)
    texts = {sequence: random_tokens(200, seed=sequence) for sequence in (3, 7, 8, 40)}
    alone = {s: logits_of(tiny_file, tokens, **PATHS[path]) for s, tokens in texts.items()}
    with loaded(tiny_file, n_ctx=1024, **PATHS[path]) as model:
        pages = model.runner.pages
        for _ in range(40):
            shortened = choose.choice(list(texts))
            pages.truncate(shortened, choose.randrange(190))
            owners = [
                s for s in texts for _ in range(min(choose.randrange(25), 200 - pages.length(s)))
            ]
            choose.shuffle(owners)
            positions = [pages.length(s) + owners[:row].count(s) for row, s in enumerate(owners)]
            tokens = [texts[s][p] for s, p in zip(owners, positions, strict=True)]
            wanted = sorted(choose.sample(range(len(owners)), choose.randint(1, len(owners))))
            logits = model.runner.run(Batch(tokens, positions, owners, wanted))
            expected = np.array([alone[owners[row]][positions[row]] for row in wanted])
            assert relative_error(logits, expected) < 0.01


def test_a_batch_with_no_outputs_still_fills_memory(tiny_file):
    tokens = random_tokens(40)
    with loaded(tiny_file) as model:
        assert model.runner.run(Batch(tokens[:30], range(30), [0] * 30, [])).shape == (0, 320)
        rest = run(model, tokens[30:])
    assert relative_error(rest, logits_of(tiny_file, tokens)[30:]) < 0.005


@pytest.mark.parametrize("path", PATHS)
def test_a_shape_that_comes_again_is_not_built_again(any_file, path, monkeypatch):
    built, build = [], GraphCompiler.step
    with loaded(any_file, **PATHS[path]) as model:
        monkeypatch.setattr(GraphCompiler, "step", lambda *given: built.append(1) or build(*given))
        first = {}
        for length in [3, 1, 40, 7] * 3:
            logits = run(model, random_tokens(length))
            assert np.array_equal(logits, first.setdefault(length, logits))
            model.runner.pages.truncate(0, 0)
    assert len(built) == 4


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch([320], [2], [0], [0]), "token id 320 at index 0"),
        (Batch([5, -1], [2, 3], [0, 0], []), "token id -1 at index 1"),
        (Batch([1.5], [2], [0], [0]), "token id 1.5"),
        (Batch([2**40], [2], [0], [0]), "from 0 to 319"),
        (Batch([5], [7], [0], [0]), "next position is 2"),
        (Batch([5, 6], [2], [0, 0], [0]), "2 tokens, 1 positions"),
        (Batch([], [], [], []), "at least one token"),
        (Batch([5], [2], [0], [1]), "not ascending rows"),
        (Batch([5, 6], [2, 3], [0, 0], [1, 0]), "not ascending rows"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(tiny_file, batch, message):
    with loaded(tiny_file) as model:
        run(model, [1, 2])
        with pytest.raises(InputError, match=message):
            model.runner.run(batch)
        assert relative_error(run(model, [3]), logits_of(tiny_file, [1, 2, 3])[2:]) < 0.005


def test_a_full_pool_refuses_the_whole_batch(tiny_file):
    with loaded(tiny_file, n_ctx=256) as model:
        run(model, random_tokens(240))
        with pytest.raises(ContextOverflowError, match="2 pages of 16, and 1 of 16 are free"):
            model.runner.run(Batch([1, 1], [0, 0], [1, 2], []))
        assert model.runner.pages.num_free_pages == 1


def test_a_cancelled_step_leaves_its_sequence_as_it_was(any_file):
    tokens = random_tokens(50)
    with loaded(any_file) as model:
        run(model, tokens[:10])
        model.runner.abort_flag.set(True)
        with pytest.raises(Cancelled):
            model.runner.run(Batch([9] * 40, range(10, 50), [0] * 40, [39]))
        model.runner.abort_flag.set(False)
        rest = run(model, tokens[10:])
    assert relative_error(rest, logits_of(any_file, tokens)[10:]) < 0.005


def test_a_forked_child_runs_the_parents_model(tiny_file):
    script = f"""
import os, signal, llamaloom
model = llamaloom.Llama({str(tiny_file)!r}, verbose=False)
def answer():
    model.reset()
    return model("The quick", temperature=0)["choices"][0]["text"]
expected = answer()
if os.fork() == 0:
    signal.alarm(60)
    same = answer() == expected
    model.close()
    os._exit(0 if same else 1)
assert os.wait()[1] == 0 and answer() == expected
"""
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"yarn_beta_fast": 8}, "yarn_beta_fast has no effect without YaRN"),
        ({"rope_scaling": "none", "rope_freq_scale": 0.5}, "rope_freq_scale has no effect"),
        ({"kv_overrides": {"llama.contxt_length": 5}}, "Did you mean 'llama.context_length'"),
    ],
)
def test_an_option_that_does_nothing_says_so(tiny_file, options, message):
    with pytest.warns(LlamaloomWarning, match=message), loaded(tiny_file, **options):
        pass


@pytest.mark.parametrize("path", PATHS)
def test_copies_of_a_sequence_go_their_own_ways(any_file, path):
    start = random_tokens(21)
    with loaded(any_file, **PATHS[path]) as model:
        run(model, start)
        for copy in (1, 2):
            model.runner.pages.adopt(copy, model.runner.pages.prefix(0))
        for sequence in (1, 0, 2):
            ending = random_tokens(20, seed=sequence + 1)
            expected = logits_of(any_file, start + ending, **PATHS[path])[21:]
            assert relative_error(run(model, ending, sequence=sequence), expected) < 0.01


def test_a_recurrent_state_is_not_wound_back_or_interleaved(hybrid_file):
    with loaded(hybrid_file) as model:
        run(model, [1, 2, 3])
        with pytest.raises(InputError, match="wound back"):
            model.runner.pages.truncate(0, 2)
        with pytest.raises(InputError, match="adjacent rows"):
            model.runner.run(Batch([1, 1, 1], [3, 0, 4], [0, 1, 0], []))
