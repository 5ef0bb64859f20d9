"""Each type of KV cache: what it stores, what attention makes of that, and its saved states."""

import gguf
import numpy as np
import pytest

from llamaloom import Engine, Llama, llama_cpp
from llamaloom.errors import ModelFileError
from llamaloom.ggml.types import dequantize
from tests.adapters import read_tensors
from tests.checkpoints import relative_error
from tests.models import first_logits, loaded, logits_of, random_tokens, rewritten, run
from tests.reference import hadamard, rounded_to_fp8

TOKENS = random_tokens(40)
# ggml's number, and the error in normal values that the type's bits explain.
TYPES = {"f32": (0, 0), "f16": (1, 3e-4), "bf16": (30, 2e-3), "f8_e4m3": (43, 0.03)}
TYPES |= {"q8_0": (8, 0.007), "q5_1": (7, 0.045), "q5_0": (6, 0.05), "q4_1": (3, 0.09)}
TYPES |= {"q4_0": (2, 0.1), "iq4_nl": (20, 0.09)}


def both(kind):
    return {"cache_type_k": kind, "cache_type_v": kind, "n_ctx": 256}


def first_layer(path, **options):
    """Its keys and values, whose inputs no cache type changes, and the logits."""
    with loaded(path, **options) as model:
        logits = run(model, TOKENS)
        snapshot = model.runner.kv_cache.read(model.runner.pages.prefix(0))
        size = next(iter(model.runner.plan.kv_cache.attentions)).head_size
    types = snapshot.key_type, snapshot.value_type
    rows = [
        dequantize(*pair).reshape(-1, size) for pair in zip(snapshot.parts, types, strict=False)
    ]
    return np.stack(rows), logits


@pytest.fixture(scope="module")
def exact(small_file):
    return first_layer(small_file, **both("f32"))


@pytest.mark.parametrize("kind", TYPES)
def test_it_stores_what_the_type_defines(small_file, exact, kind):
    rows, _ = first_layer(small_file, **both(kind))
    wanted, limit = exact[0], TYPES[kind][1]
    if kind.startswith(("q", "iq")):
        wanted = hadamard(wanted)
    assert np.linalg.norm(rows - wanted) <= limit * np.linalg.norm(wanted)
    if kind == "f8_e4m3":
        assert np.array_equal(rows, rounded_to_fp8(wanted))
    elif kind != "iq4_nl":  # The gguf package cannot encode it.
        theirs = gguf.GGMLQuantizationType[kind.upper()]
        expected = gguf.dequantize(gguf.quantize(wanted, theirs), theirs)
        assert np.isclose(rows, expected, rtol=2e-3, atol=2e-3).mean() > 0.99


@pytest.mark.parametrize("kind", TYPES)
def test_unfused_attention_takes_any_keys_and_float_values(small_file, exact, kind):
    values = "f32" if kind.startswith(("q", "iq")) else kind
    options = both(kind) | {"cache_type_v": values, "flash_attn": False}
    error = np.linalg.norm(logits_of(small_file, TOKENS, chunk=7, **options) - exact[1])
    assert error <= (0.01 + 3 * TYPES[kind][1]) * np.linalg.norm(exact[1])


@pytest.mark.parametrize("kind", TYPES)
def test_its_state_loads_with_its_own_type_and_with_another(small_file, kind):
    """In F32 the stored values are the same, so attention must make the same of them."""
    with Engine(small_file, **both(kind)) as engine:
        state, logits = engine.save_state(TOKENS), first_logits(engine, TOKENS)
    for other in kind, "f32":
        with Engine(small_file, **both(other)) as engine:
            engine.load_state(state)
            assert engine.generate(TOKENS, max_tokens=1).usage.cached_tokens == len(TOKENS) - 1
            limit = 1e-6 if other == kind else 0.01 + TYPES[kind][1]
            assert relative_error(first_logits(engine, TOKENS), logits) < limit


@pytest.mark.parametrize("flash", [True, False])
def test_a_files_scales_bring_keys_and_values_into_fp8s_range(small_file, tmp_path, flash):
    """Powers of two change no rounding, so the logits are those of the model that needs none."""
    weights, options = read_tensors(small_file), both("f8_e4m3") | {"flash_attn": flash}
    factors = {"attn_k": 2**10, "attn_q": 2**-10, "attn_v": 2**12, "attn_output": 2**-12}
    names = {f"blk.1.{name}.weight": factor for name, factor in factors.items()}
    base = rewritten(small_file, tmp_path / "base.gguf", tensors={n: weights[n] for n in names})
    large = {name: weights[name] * factor for name, factor in names.items()}
    clipped = rewritten(small_file, tmp_path / "clipped.gguf", tensors=large)
    scales = {f"blk.1.attn_{x}.{x}_scale": np.float32([factors[f"attn_{x}"]]) for x in "kv"}
    scaled = rewritten(small_file, tmp_path / "scaled.gguf", tensors=large | scales)
    expected = logits_of(base, TOKENS, **options)
    assert relative_error(logits_of(scaled, TOKENS, **options), expected) < 1e-5
    assert relative_error(logits_of(clipped, TOKENS, **options), expected) > 0.1
    for first, second in ("f8_e4m3", "f32"), ("f32", "f8_e4m3"):
        with Engine(scaled, **both(first)) as saving, Engine(scaled, **both(second)) as loading:
            loading.load_state(saving.save_state(TOKENS))
            with Engine(base, **both(first)) as a, Engine(base, **both(second)) as b:
                b.load_state(a.save_state(TOKENS))
                assert relative_error(first_logits(loading, TOKENS), first_logits(b, TOKENS)) < 1e-5


@pytest.mark.parametrize("values", [[0], [np.nan], [1, 1]])
def test_a_scale_that_cannot_divide_is_refused(small_file, tmp_path, values):
    tensors = {"blk.0.attn_v.v_scale": np.float32(values)}
    with pytest.raises(ModelFileError, match="v_scale is not one F32 number"):
        Engine(rewritten(small_file, tmp_path / "odd.gguf", tensors=tensors))


@pytest.mark.parametrize("kind", TYPES)
def test_llama_takes_ggmls_number(small_file, kind):
    number = TYPES[kind][0]
    assert getattr(llama_cpp, f"GGML_TYPE_{kind.upper()}") == number
    with Llama(small_file, type_k=number, verbose=False) as model:
        assert model._model.runner.plan.kv_cache.attention.key_type.name == kind.upper()
