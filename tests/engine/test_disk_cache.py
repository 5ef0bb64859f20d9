"""The disk cache. A cold engine, with no cache, is the reference."""

import functools
import os
import random
import shutil
import stat
import threading
import warnings

import numpy as np
import pytest

from llamaloom import DiskCache, Engine, llama_cpp
from llamaloom.engine.state import folder, writer
from llamaloom.errors import InputError, LlamaloomWarning, StateError
from tests.architectures.families import prepared
from tests.models import PATHS, random_tokens, with_one_weight_changed

FAMILIES = ["llama", "qwen35", "gemma3"]
PROMPT = random_tokens(200)
SMALL = {"n_ctx": 1024, "n_ubatch": 64, "n_parallel": 2}
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: prepared(name, tmp_path_factory.mktemp(name))[1])


def answer(engine, prompt, count=1):
    """The cached tokens' number, the answer, and the logits of each of its tokens."""
    rows = []
    done = engine.generate(
        prompt,
        max_tokens=count,
        temperature=0,
        ignore_eos=True,
        logits_processor=lambda _, row: rows.append(row.copy()) or row,
    )
    return done.usage.cached_tokens, done.tokens, np.array(rows)


def restarted(path, prompt=PROMPT, count=1, **options):
    with Engine(path, **SMALL | options) as engine:
        return answer(engine, prompt, count)


def size_of(path):
    return sum(file.stat().st_size for file in path.glob("*.kv"))


@pytest.mark.parametrize("family", [*FAMILIES, "mamba2", "mistral with a window", "deepseek v3"])
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_restart_loses_no_token_and_changes_no_bit(model, family, kind, tmp_path, own_products):
    path, prompt, known = model(family), PROMPT, 0
    types = {} if family in ("mamba2", "deepseek v3") else {"cache_type_k": kind}
    with Engine(path, **SMALL | types) as engine:
        exact = engine._model.runner.batch_invariant
    for turn in range(3):
        cached, tokens, logits = restarted(path, prompt, 20, cache_dir=tmp_path, **types)
        cold = restarted(path, prompt, 20, **types)[2]
        assert cached == known
        assert np.array_equal(logits, cold) if exact else np.allclose(logits[0], cold[0], atol=0.05)
        known = len(prompt) + 19
        prompt = prompt + tokens + random_tokens(30, seed=turn)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [*map(PATHS.get, list(PATHS)[3:]), {"overlap": True}], ids=str)
def test_other_kernels_and_overlap_resume_too(model, family, options, tmp_path):
    _, tokens, _ = restarted(model(family), count=40, cache_dir=tmp_path, **options)
    prompt = [*PROMPT, *tokens, 7]
    cached, _, logits = restarted(model(family), prompt, cache_dir=tmp_path, **options)
    assert cached == 239
    np.testing.assert_allclose(logits, restarted(model(family), prompt, **options)[2], atol=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_prompts_losses_and_restarts_give_a_cold_runs_bits(
    model, family, tmp_path, own_products
):
    choose, prompts, reused = random.Random(0), [PROMPT], 0
    with Engine(model(family), **SMALL) as cold:
        for _ in range(8):
            options = SMALL | {
                "cache_ram": choose.choice([0, 64]),
                "n_ubatch": choose.choice([24, 300]),
            }
            with Engine(model(family), cache_dir=tmp_path, **options) as engine:
                for _ in range(3):
                    stem = choose.choice(prompts)[: choose.choice([choose.randrange(400), 400])]
                    prompt = stem + random_tokens(choose.randrange(1, 90), seed=len(prompts))
                    cached, tokens, logits = answer(
                        engine, prompt, count := choose.randrange(1, 20)
                    )
                    cold._model.loop.forget()
                    assert np.array_equal(logits, answer(cold, prompt, count)[2])
                    prompts.append(prompt + tokens)
                    reused += cached
            choose.choice(sorted(tmp_path.iterdir(), key=os.path.getmtime)).unlink()
    assert reused > 500


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_common_prefix_is_stored_once_and_serves_at_any_token(model, family, tmp_path):
    restarted(model(family), cache_dir=tmp_path)
    first = size_of(tmp_path)
    assert restarted(model(family), PROMPT[:183] + [299] * 9, cache_dir=tmp_path)[0] == 183
    assert first < size_of(tmp_path) < 1.15 * first
    before = set(tmp_path.iterdir())
    assert restarted(model(family), PROMPT[:77], cache_dir=tmp_path)[0] == 76
    assert set(tmp_path.iterdir()) == before


def test_a_recurrent_state_is_stored_where_a_prompt_left_the_disks(hybrid_file, tmp_path):
    prompts = [PROMPT[:100] + [token] * 30 for token in (297, 298, 299)]
    assert [restarted(hybrid_file, one, cache_dir=tmp_path)[0] for one in prompts] == [0, 0, 100]


def test_a_long_prefill_keeps_no_interim_state(hybrid_file, tmp_path):
    restarted(hybrid_file, random_tokens(900), cache_dir=tmp_path)
    states = [file for file in tmp_path.iterdir() if b'"kind":"state"' in file.read_bytes()]
    assert len(states) == 2  # Before and after the last token.


@pytest.mark.parametrize(
    "other",
    [
        {"cache_type_k": "q8_0"},
        {"cache_type_v": "f32"},
        {"rope_freq_base": 77.0},
        {"kernels": False},
    ],
    ids=str,
)
def test_what_changes_the_bits_is_kept_apart(tiny_file, tmp_path, other, own_products):
    runs = {}, other, {}, other
    cached = [restarted(tiny_file, cache_dir=tmp_path, **options)[0] for options in runs]
    assert cached == [0, 0, 199, 199]


def test_models_share_a_folder_and_no_page(tiny_file, tmp_path):
    other = with_one_weight_changed(tiny_file, tmp_path / "other.gguf")
    cached = [restarted(path, cache_dir=tmp_path)[0] for path in (tiny_file, other) * 2]
    assert cached == [0, 0, 199, 199]


def test_only_the_owner_can_read_it_and_other_files_stay(tiny_file, tmp_path):
    restarted(tiny_file, cache_dir=(cache := tmp_path / "cache"))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in cache.iterdir()} == {0o600}
    names = ["notes.kv", "mine.state", f"{0:032}.state", ".llamaloom-mine.partial"]
    for name in names:
        (cache / name).write_text("mine")
        os.utime(cache / name, (0, 0))
    (link := cache / f"llamaloom-{0:032}.kv").symlink_to(cache / names[0])
    (cache / f"llamaloom-{1:032}.kv").mkdir()
    (abandoned := cache / f".llamaloom-{0:016}.partial").touch()
    os.utime(abandoned, (0, 0))
    for seed in range(1, 4):
        restarted(tiny_file, random_tokens(900, seed=seed), cache_dir=cache, cache_disk=1)
    assert restarted(tiny_file, cache_dir=cache)[0] == 0
    assert [(cache / name).read_text() for name in names] == ["mine"] * 4
    assert link.is_symlink() and not abandoned.exists()


def test_two_engines_share_pages_and_one_limit(tiny_file, tmp_path):
    prompts = [random_tokens(800, seed=seed) for seed in range(5)]
    options = SMALL | {"cache_dir": tmp_path, "cache_disk": 1}
    with Engine(tiny_file, **options) as first, Engine(tiny_file, **options) as second:
        for engine, index, known in (first, 0, 0), (second, 1, 0), (second, 0, 799), (first, 2, 0):
            assert answer(engine, prompts[index])[0] == known
            engine._model.cache_folder.writer.flush()
            assert size_of(tmp_path) <= 1 << 20
    with Engine(tiny_file, **SMALL, cache=DiskCache(tmp_path, 0)) as reader:
        cached = [answer(reader, prompt)[0] for prompt in prompts[:3]]
    assert cached[0] == cached[2] == 799 and 0 < cached[1] < 799  # The least recent lost its end.


def test_a_prompt_over_the_limit_keeps_its_start(tiny_file, tmp_path):
    for known in 0, 128:
        with Engine(tiny_file, **SMALL, cache=DiskCache(tmp_path, 100_000)) as engine:
            assert answer(engine, random_tokens(700))[0] == known


@pytest.mark.parametrize("family", FAMILIES)
def test_damage_costs_only_time_and_heals(model, family, tmp_path, own_products):
    choose, path = random.Random(1), model(family)
    _, _, cold = restarted(path, cache_dir=tmp_path / "whole")
    for index, name in enumerate(os.listdir(tmp_path / "whole")):
        cache = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        data = bytearray((cache / name).read_bytes())
        at = choose.choice([choose.randrange(12, 600), choose.randrange(12, len(data))])
        data[at] ^= 4
        (cache / name).write_bytes(data[:at] if choose.random() < 0.3 else data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LlamaloomWarning)
            assert np.array_equal(restarted(path, cache_dir=cache)[2], cold)
        cached, _, logits = restarted(path, cache_dir=cache)
        assert cached == 199 and np.array_equal(logits, cold)


def test_the_pages_before_a_damaged_one_still_serve(tiny_file, tmp_path):
    restarted(tiny_file, cache_dir=tmp_path)
    last = min(tmp_path.iterdir(), key=os.path.getsize)
    last.write_bytes(last.read_bytes()[:-40] + bytes(40))
    with pytest.warns(LlamaloomWarning, match="checksum"):
        assert restarted(tiny_file, cache_dir=tmp_path)[0] == 128
    assert not last.exists()


def test_a_full_disk_warns_once_and_leaves_no_part(tiny_file, tmp_path, monkeypatch):
    def fill(file, *_):
        file.write(b"LLOOM")
        raise OSError(28, os.strerror(28))

    with Engine(tiny_file, **SMALL, cache_dir=tmp_path) as engine:
        with monkeypatch.context() as patch, pytest.warns(LlamaloomWarning, match="space") as said:
            patch.setattr(folder, "write_segment", fill)
            answer(engine, PROMPT)
            engine._model.cache_folder.writer.flush()
        assert len(said) == 1 and not os.listdir(tmp_path)
        answer(engine, PROMPT)
    assert restarted(tiny_file, cache_dir=tmp_path)[0] == 199


def test_it_does_not_take_a_disks_last_gigabyte(tiny_file, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=1 << 40)
    room = (1 << 30) + 150_000
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=room - size_of(tmp_path))
    )
    for seed in range(3):
        restarted(tiny_file, random_tokens(200, seed=seed), cache_dir=tmp_path)
    assert size_of(tmp_path) <= 150_000
    assert restarted(tiny_file, random_tokens(200, seed=2), cache_dir=tmp_path)[0] == 199


def test_a_stuck_disk_stalls_nothing_and_queues_little(any_file, tmp_path, monkeypatch):
    moving, write = threading.Event(), folder.write_segment
    monkeypatch.setattr(folder, "write_segment", lambda *given: moving.wait() and write(*given))
    monkeypatch.setattr(writer, "MAX_QUEUED_BYTES", 200_000)
    prompt = random_tokens(900)
    with Engine(any_file, **SMALL, cache_dir=tmp_path) as engine:
        try:
            assert len(answer(engine, prompt, 30)[1]) == 30
        finally:
            moving.set()
        engine._model.cache_folder.writer.flush()
        assert 0 < size_of(tmp_path) < 300_000
        monkeypatch.undo()
        answer(engine, prompt)  # What was left out is caught up from memory.
    assert restarted(any_file, prompt, cache_dir=tmp_path)[0] == 899


@pytest.mark.parametrize("family", FAMILIES)
def test_a_disk_cache_gives_its_pages_as_a_state(model, family, tmp_path):
    _, tokens, _ = restarted(model(family), count=5, cache_dir=tmp_path)
    with Engine(model(family), **SMALL) as engine:
        engine.load_state(state := DiskCache(tmp_path)[PROMPT[:50]])
        assert state.input_ids.tolist() == PROMPT + tokens[:4]
        cached, _, logits = answer(engine, PROMPT + tokens)
    assert cached == 204
    np.testing.assert_allclose(logits, restarted(model(family), PROMPT + tokens)[2], atol=1e-4)


def test_options_that_cannot_work_are_refused(tiny_file, tmp_path):
    with pytest.raises(InputError, match="without cache_dir"):
        Engine(tiny_file, cache_disk=5)
    with pytest.raises(InputError, match="cache_dir"):
        Engine(tiny_file, cache_dir="")
    with pytest.raises(StateError, match="cannot hold a cache"):
        Engine(tiny_file, cache_dir=tiny_file)
    with pytest.raises(InputError, match="no DiskCache too"):
        restarted(tiny_file, cache_dir=tmp_path, cache=DiskCache(tmp_path))


def test_the_drop_in_takes_no_download_folder_for_a_disk_cache(tiny_file, tmp_path):
    with pytest.warns(LlamaloomWarning, match="cache_dir"):
        llama = llama_cpp.Llama(tiny_file, cache_dir=tmp_path, verbose=False)
    with llama:
        llama(PROMPT, max_tokens=1)
    assert not os.listdir(tmp_path)


def test_a_config_names_the_folder_beside_itself(tiny_file, tmp_path):
    (config := tmp_path / "models.toml").write_text(
        f"[models.a]\nsource = '{tiny_file}'\ncache_dir = 'kv'\ncache_disk = 5"
    )
    with Engine.from_config(config) as engine:
        answer(engine, PROMPT)
    assert restarted(tiny_file, cache_dir=tmp_path / "kv")[0] == 199


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_states_rounding_never_reaches_the_disk(model, family, tmp_path, own_products):
    path, longer, other = model(family), [*PROMPT, 5, 6], PROMPT[:20] + random_tokens(90, seed=1)
    with Engine(path, **SMALL, cache_type_k="q4_0") as coarse:
        state = coarse.save_state(PROMPT)
    with Engine(path, **SMALL, cache_dir=tmp_path) as engine:
        engine.load_state(state)
        cached, _, rounded = answer(engine, longer)
        answer(engine, other)
    assert cached == 199 and not np.array_equal(rounded, restarted(path, longer)[2])
    assert restarted(path, other, cache_dir=tmp_path)[0] == 109  # It only started alike.
    for prompt in other, longer:
        later = restarted(path, prompt, cache_dir=tmp_path)[2]
        assert np.array_equal(later, restarted(path, prompt)[2])


def test_a_disk_cache_stores_what_follows_a_loaded_state_whole(tiny_file, tmp_path):
    longer = PROMPT + random_tokens(60, seed=1)
    with Engine(tiny_file, **SMALL) as engine:
        DiskCache(tmp_path)[PROMPT] = engine.save_state(PROMPT)
    cached = [restarted(tiny_file, longer, cache=DiskCache(tmp_path))[0] for _ in range(2)]
    assert cached == [199, 259] and not size_of(tmp_path)
