"""LongRoPE's factors go by a text's length, as in transformers, whatever the context."""

import hashlib
import struct

import pytest

from llamaloom import Llama
from llamaloom.engine.requests.base import Request
from llamaloom.engine.state.disk_cache import DiskCache
from llamaloom.engine.state.format import State
from llamaloom.engine.state.prompt_cache import RAMCache
from tests.architectures.cases import rope
from tests.architectures.cases.dense import FACTORS
from tests.checkpoints import reference_logits, relative_error, save_checkpoint
from tests.models import converted, first_logits, force, random_tokens

TRAINED = 64
TOKENS = random_tokens(100)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    settings = rope("longrope", **FACTORS, partial_rotary_factor=0.75) | {"num_attention_heads": 2}
    settings |= {"pad_token_id": None}
    reference = save_checkpoint(
        folder / "hf", "phi3", original_max_position_embeddings=TRAINED, **settings
    )
    return converted(folder / "hf", folder / "phi.gguf"), reference


def load(phi, n_ctx=0, **options):
    return Llama(phi[0], n_ctx=n_ctx, verbose=False, **options)


def assert_right(phi, tokens, logits):
    assert relative_error(logits, reference_logits(phi[1], tokens)[-1]) < 0.01, len(tokens)


def check(phi, model, *lengths):
    for length in lengths:
        assert_right(phi, TOKENS[:length], first_logits(model, TOKENS[:length]))


@pytest.mark.parametrize("options", [{}, {"n_ctx": 128}, {"kernels": False}])
def test_short_and_long_texts_share_no_keys(phi, options):
    with load(phi, **options) as model:
        check(phi, model, 40, 100, 50, TRAINED, TRAINED + 1, 40)


@pytest.mark.parametrize("lookup", [False, True])
def test_a_generation_switches_to_the_long_factors(phi, lookup):
    tokens, seen = TOKENS[:10] * 8, []
    say = force(tokens[55:])

    def note(ids, logits):
        seen.append((list(ids), logits.copy()))
        return say(ids, logits)

    with load(phi, lookup=lookup) as model:
        model(tokens[:55], max_tokens=20, temperature=0, logits_processor=note)
    assert [ids for ids, _ in seen] == [tokens[:length] for length in range(55, 75)]
    for ids, logits in seen:
        assert_right(phi, ids, logits)


def test_texts_that_run_together_keep_their_own_factors(phi):
    class Reading(Request):
        def on_outputs(self, position, results):
            self.logits = results[0][0].copy()

    jobs = [Reading(TOKENS[:n], range(n - 1, n)) for n in (30, 90, 50, 70)]
    with load(phi, n_parallel=4) as model:
        model._model.run(jobs)
    for job in jobs:
        assert_right(phi, job.tokens, job.logits)


@pytest.mark.parametrize("length", [40, TRAINED + 1, 80])
@pytest.mark.parametrize("disk", [False, True])
def test_a_prompt_cache_serves_only_texts_with_its_factors(phi, length, disk, tmp_path):
    cache = DiskCache(tmp_path) if disk else RAMCache()
    for lengths in [length], [50], [100]:
        with load(phi) as model:
            model.set_cache(cache)
            check(phi, model, *lengths)


def without_mark(state):
    """The state as a release that did not note the factors wrote it."""
    data = bytes(state)[:-32]
    (size,) = struct.unpack_from("<I", data, 12)
    header = data[16 : 16 + size].replace(b',"short_rope":true', b"")
    data = data[:12] + struct.pack("<I", len(header)) + header + data[16 + size :]
    return State(data + hashlib.sha256(data).digest())


@pytest.mark.parametrize("change", [lambda state: state, without_mark])
@pytest.mark.parametrize(("n_ctx", "length"), [(TRAINED, 40), (0, 40), (0, 80)])
def test_a_state_gives_no_text_the_wrong_factors(phi, n_ctx, length, change):
    with load(phi, n_ctx) as model:
        model.eval(TOKENS[:length])
        state = change(model.save_state())
    with load(phi) as model:
        model.load_state(state)
        assert model.save_state().input_ids.tolist() == TOKENS[:length]
        check(phi, model, 100, 50)
