"""States of a model with latent attention. Version 1 of the format has its values too."""

import numpy as np
import pytest

from llamaloom import DiskCache, Engine, State
from tests.checkpoints import relative_error
from tests.models import PATHS, first_logits
from tests.stored import unpack, write_latent_model

STATES = [
    ("0.1", 64, "F16", "F16"),
    ("0.1", 64, "Q8_0", "Q8_0"),
    ("0.1", 64, "Q8_0", "F16"),
    ("0.1", 32, "Q8_0", "Q8_0"),  # Its keys were rotated in longer runs than they are now.
    ("0.2", 32, "Q8_0", "Q8_0"),
]


def opened(folder, release, rank, keys, values):
    unpack(release, folder)
    write_latent_model(model := folder / "latent.gguf", rank)
    return model, folder / f"latent{rank}-{keys}-{values}.state"


@pytest.mark.parametrize("sample", STATES, ids=str)
@pytest.mark.parametrize("path", ["own kernels", "ggml flash", "ggml plain"])
def test_a_state_gives_what_its_prompt_gives(sample, path, tmp_path):
    model, state = opened(tmp_path, *sample)
    with Engine(model) as fresh:
        expected = first_logits(fresh, "a fox!")
    for kind in "f16", "q8_0":
        with Engine(model, cache_type_k=kind, **PATHS[path]) as engine:
            engine.load_state(State.load(state))
            assert engine.generate("a fox!", max_tokens=1).usage.cached_tokens == 10
            limit = 0.03 if "Q8_0" in (kind.upper(), sample[2]) else 0.01
            assert relative_error(first_logits(engine, "a fox!"), expected) < limit


def test_a_prompt_cache_gives_the_answer_of_the_release_that_filled_it(tmp_path):
    model, state = opened(tmp_path, *STATES[0])
    (tmp_path / "cache").mkdir()
    state.rename(tmp_path / "cache" / f"{'0' * 32}.state")
    with Engine(model, cache=DiskCache(tmp_path / "cache")) as engine:
        done = engine.generate("a fox!", max_tokens=1, temperature=0, logprobs=0)
    assert (done.usage.cached_tokens, done.tokens) == (10, [231])
    assert done.logprobs[0].logprob == pytest.approx(-1.44610, abs=1e-3)


@pytest.mark.parametrize("sample", STATES[:2], ids=str)
def test_saving_it_again_keeps_its_keys_and_drops_its_values(sample, tmp_path):
    model, state = opened(tmp_path, *sample)
    with Engine(model, cache_type_k=sample[2].lower()) as engine:
        engine.load_state(old := State.load(state))
        new = bytes(engine.save_state("a fox"))
    size = 10 * (192 if sample[2] == "F16" else 102)
    keys = bytes(old)[:-32][-size * 5 // 3 :][:size]
    before, again = new[: -32 - size], new[-32 - size : -32]
    assert before.endswith(b"}")
    if sample[2] == "F16":  # Our kernels round a head's smallest values.
        keys, again = (np.frombuffer(one, np.float16).astype(float) for one in (keys, again))
        assert np.abs(again - keys).max() <= 2**-13 * np.abs(keys).max()
    else:
        assert again == keys
