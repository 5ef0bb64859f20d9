"""LoRA adapters and control vectors at work, against PEFT and hooks in transformers."""

import gguf
import numpy as np
import pytest

from llamaloom import Engine, Llama, RAMCache, llama_cpp
from llamaloom.errors import (
    InputError,
    LlamaloomWarning,
    ModelFileError,
    StateError,
    UnsupportedError,
)
from llamaloom.tools import convert_adapter, merge_lora
from tests.adapters import LORA_KEYS, make_peft_adapter, read_tensors, write_tensors
from tests.architectures.families import CASES, prepared
from tests.checkpoints import reference_logits, relative_error
from tests.cli import llamaloom
from tests.models import PATHS, first_logits, logits_of, random_tokens, requantized, rewritten

TOKENS = random_tokens(40)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


def adapted(base, folder, **settings):
    """PEFT's model, and the adapter's file."""
    model = make_peft_adapter(base, folder, **settings)
    convert_adapter(folder, path := folder.with_suffix(".gguf"), "F32", base=base)
    return model, path


@pytest.fixture(scope="module")
def two(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    _, formal = adapted(tiny_folder, folder / "formal", r=16)
    _, terse = adapted(
        tiny_folder, folder / "terse", seed=1, r=3, target_modules=["v_proj", "up_proj"]
    )
    return formal, terse


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gpt2", "gemma3", "qwen35"])
def test_logits_are_pefts(family, tmp_path):
    base, path = prepared(family, tmp_path)
    model, lora = adapted(tmp_path / "checkpoint", tmp_path / "adapter")
    expected = reference_logits(model, TOKENS)
    assert relative_error(reference_logits(base, TOKENS), expected) > 0.1
    for way, chunk in ("own kernels", 1), ("own kernels", None), ("ggml plain", None):
        ours = logits_of(path, TOKENS, lora=lora, chunk=chunk, n_ctx=64, **PATHS[way])
        assert relative_error(ours, expected) < 0.01


@pytest.mark.parametrize("way", ["own kernels", "ggml plain"])
def test_embeddings_and_the_output_adapt(tiny_folder, tiny_file, tmp_path, way):
    model, lora = adapted(tiny_folder, tmp_path / "a", target_modules=["embed_tokens", "lm_head"])
    with Engine(tiny_file, lora=lora, **PATHS[way]) as engine:
        ours = first_logits(engine, TOKENS)
    assert relative_error(ours, reference_logits(model, TOKENS)[-1]) < 0.01


def merged(path, output, loras):
    """In numpy. `loras` has each adapter's scale."""
    tensors = read_tensors(path)
    for lora, scale in loras.items():
        own = read_tensors(lora)
        for name in (name.removesuffix(".lora_a") for name in own if name.endswith(".lora_a")):
            a, b = own[name + ".lora_a"], own[name + ".lora_b"]
            tensors[name] += scale * LORA_KEYS["adapter.lora.alpha"] / a.shape[-2] * (b @ a)
    return rewritten(path, output, tensors=tensors)


def random_adapter(path, output, architecture="llama", *, rank=16):
    """For every matrix of the blocks, experts included."""
    chance, tensors = np.random.default_rng(0), {}
    for name, values in read_tensors(path).items():
        if name.startswith("blk.") and values.ndim > 1:
            *experts, rows, columns = values.shape
            a = chance.normal(0, columns**-0.5, (*experts, rank, columns))
            tensors[name + ".lora_a"] = a.astype(np.float16)
            tensors[name + ".lora_b"] = chance.normal(0, 0.1, (*experts, rows, rank)).astype("f2")
    return write_tensors(output, architecture, tensors, LORA_KEYS)


@pytest.mark.parametrize("way", ["own kernels", "ggml plain"])
@pytest.mark.parametrize("family", ["qwen3moe", "deepseek v3"])
def test_experts_and_heads_adapt(family, way, tmp_path):
    _, path = prepared(family, tmp_path)
    lora = random_adapter(path, tmp_path / "lora.gguf", CASES[family].architecture)
    expected = logits_of(merged(path, tmp_path / "merged.gguf", {lora: 1}), TOKENS)
    assert relative_error(logits_of(path, TOKENS), expected) > 0.1
    assert relative_error(logits_of(path, TOKENS, lora=lora, **PATHS[way]), expected) < 0.01


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q3_K"])
def test_over_a_quantized_base(small_file, tmp_path, kind):
    """As close to the merged floats as the base is to its own: activations are rounded too."""
    path = requantized(small_file, tmp_path / "base.gguf", lambda _: kind)
    lora = random_adapter(path, tmp_path / "lora.gguf")
    floats = logits_of(merged(path, tmp_path / "floats.gguf", {}), TOKENS)
    expected = logits_of(merged(path, tmp_path / "merged.gguf", {lora: 1}), TOKENS)
    rounding = relative_error(logits_of(path, TOKENS), floats)
    assert relative_error(logits_of(path, TOKENS, lora=lora), expected) < 1.5 * rounding
    assert relative_error(floats, expected) > 5 * rounding


def test_several_add_up_with_their_scales(tiny_file, two, tmp_path):
    scales = {two[0]: 0.5, two[1]: -1.5}
    expected = logits_of(merged(tiny_file, tmp_path / "merged.gguf", scales), TOKENS)
    assert relative_error(logits_of(tiny_file, TOKENS, lora=scales), expected) < 0.01
    same = logits_of(tiny_file, TOKENS, lora=[two[0], (two[1], -1.5)], lora_scale=0.5)
    assert relative_error(same, expected) < 0.01


def test_on_workers(small_file, workers, tmp_path):
    given = {"lora": random_adapter(small_file, tmp_path / "lora.gguf"), "n_ctx": 256}
    row = np.random.default_rng(0).normal(size=256).astype(np.float32)
    given["control_vector"] = control_vector(tmp_path / "v.gguf", {1: row, 3: row})
    ours = logits_of(small_file, TOKENS, rpc=workers, n_gpu_layers=3, **given)
    assert relative_error(ours, logits_of(small_file, TOKENS, **given)) < 0.01


def test_each_request_of_a_batch_has_its_own_and_shares_no_memory(tiny_file, two, own_products):
    choices = [[], "formal", {1: 2.0}, [{"id": 0, "scale": 0.5}, {"id": 1}], None]
    loads = [[], two[0], {two[1]: 2.0}, {two[0]: 0.5, two[1]: 1.0}, list(two)]
    expected = []
    for lora in loads:
        with Engine(tiny_file, lora=lora) as engine:
            expected.append(engine.generate(TOKENS, **GREEDY).logprobs)
    assert len({str(one) for one in expected}) == len(loads)
    with Engine(tiny_file, lora=two) as engine:
        executor, steps = engine._model.loop.executor, []
        executor.on_step = steps.append
        blocker = engine.stream([1], max_tokens=500, ignore_eos=True)
        for cached in 0, len(TOKENS) - 1:
            streams = [engine.stream(TOKENS, lora=lora, **GREEDY) for lora in choices]
            answers = [list(stream)[-1].completion for stream in streams]
            assert [answer.logprobs for answer in answers] == expected
            assert {answer.usage.cached_tokens for answer in answers} == {cached}
        assert max(steps) > 2 and list(blocker)


def test_the_disk_cache_keeps_adapters_and_scales_apart(tiny_file, two, tmp_path):
    for cached in 0, len(TOKENS) - 1:
        with Engine(tiny_file, lora=two, cache_dir=tmp_path) as engine:
            for lora in {0: 1.0}, {0: 0.5}, {1: 1.0}, {}:
                assert engine.generate(TOKENS, lora=lora, **GREEDY).usage.cached_tokens == cached


def test_states_and_prompt_caches_belong_to_their_adapters(tiny_file, two):
    cache = RAMCache()
    with Engine(tiny_file, lora=two, cache=cache) as engine:
        engine.generate(TOKENS, lora=0, **GREEDY)
        both = engine.save_state(TOKENS)
        engine.set_lora([])
        assert engine.lora_adapters == [(str(path), 0) for path in two]
        none = engine.save_state(TOKENS)
        with pytest.raises(StateError, match="other adapters"):
            engine.load_state(both)
    for lora, cached in (two[0], len(TOKENS) - 1), (two[1], 0), ([], 0):
        with Engine(tiny_file, lora=lora, cache=cache) as engine:
            assert engine.generate(TOKENS, **GREEDY).usage.cached_tokens == cached
    with Engine(tiny_file) as engine:
        assert engine.load_state(none) == TOKENS


def test_llama_the_drop_in_and_the_command_take_them(tiny_file, two):
    with Engine(tiny_file, lora={two[0]: 0.5}) as engine:
        expected, text = first_logits(engine, TOKENS), engine.chat("Hi", **GREEDY).text
    for kind in Llama, llama_cpp.Llama:
        with kind(str(tiny_file), lora_path=str(two[0]), lora_scale=0.5, verbose=False) as llama:
            assert relative_error(first_logits(llama, TOKENS), expected) < 1e-3
    with pytest.warns(LlamaloomWarning, match="lora_base has no effect"):
        Llama(tiny_file, lora_path=two[0], lora_base="f16.gguf", verbose=False).close()
    run = "run", "-m", tiny_file, "-p", "Hi", "-n", 12, "--temp", 0, "--ignore-eos"
    for flags in (
        ("--lora", two[0], "--lora-scale", 0.5),
        ("--lora-scaled", two[0], 0.5),
        ("--lora-scaled", f"{two[1]}:0,{two[0]}:0.5"),
    ):
        assert llamaloom(*run, *flags).stdout == text + "\n"


def test_mistakes_are_named(tiny_file, small_file, two):
    with pytest.raises(ModelFileError, match=r"blk\.0\.attn_k\.weight"):
        Engine(small_file, lora=two[0])
    with pytest.raises(InputError, match="lora_scale has no effect"):
        Engine(tiny_file, lora_scale=0.5)
    with Engine(tiny_file, lora=two) as engine:
        for lora, said in (2, r"no adapter 2. Use one of 0 \(formal"), ({0: "x"}, "lora is"):
            with pytest.raises(InputError, match=said):
                engine.generate("Hi", lora=lora)
        for lora in False, [{"id": 0, "scal": 0}], {True: 1}:
            with pytest.raises(InputError, match="lora is"):
                engine.set_lora(lora)
        for lora in ("terse", 0.5), (1, 0.5), {"id": 1, "scale": 0.5}, {two[1]: 0.5}:
            engine.set_lora(lora)
            assert [scale for _, scale in engine.lora_adapters] == [0, 0.5]
    with pytest.raises(ModelFileError, match="is an adapter"):
        Engine(two[0])


def control_vector(path, rows):
    tensors = {f"direction.{layer}": row for layer, row in rows.items()}
    return write_tensors(path, "controlvector", tensors, {"controlvector.model_hint": "llama"})


@pytest.mark.parametrize("layers", [None, (2, 2)])
@pytest.mark.parametrize("family", ["qwen35", "gemma3"])
def test_control_vectors_add_to_the_layers_outputs(family, layers, tmp_path):
    import torch

    model, path = prepared(family, tmp_path)
    first, second = np.random.default_rng(0).normal(size=(2, 3, 128)).astype(np.float32)
    vectors = [control_vector(tmp_path / "a.gguf", {1: first[1], 2: first[2]})]
    vectors.append((control_vector(tmp_path / "b.gguf", {2: second[2]}), -2))
    added = {1: first[1] * (layers is None), 2: first[2] - 2 * second[2]}
    plain = reference_logits(model, TOKENS)
    for layer, row in added.items():
        model.model.layers[layer].register_forward_hook(lambda *io, r=row: io[2] + torch.tensor(r))
    expected = reference_logits(model, TOKENS)
    options = {"control_vector": vectors, "control_vector_layer_range": layers}
    assert relative_error(logits_of(path, TOKENS, **options), expected) < 0.01
    assert relative_error(plain, expected) > 0.1
    with Engine(path, **options) as engine, Engine(path) as other:
        assert relative_error(first_logits(engine, TOKENS), expected[-1]) < 0.01
        with pytest.raises(StateError):
            other.load_state(engine.save_state(TOKENS))
    with pytest.raises(InputError, match="holds none of the model's layers"):
        Engine(path, control_vector=vectors, control_vector_layer_range=(7, 9))


def test_an_adapter_may_repeat_a_norm_but_not_change_it(tiny_file, tmp_path):
    name, gate = "blk.1.ffn_norm.weight", "blk.0.ffn_gate.weight"
    base = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tiny_file).tensors}
    a, b = (np.full((4, size), 0.1, np.float32) for size in base[gate].shape[::-1])
    pair = {f"{gate}.lora_a": a, f"{gate}.lora_b": b.T.copy()}
    plain, same, changed = (
        write_tensors(tmp_path / f"{number}.gguf", "llama", pair | norms, LORA_KEYS)
        for number, norms in enumerate([{}, {name: base[name].copy()}, {name: base[name] * 2}])
    )
    expected = logits_of(tiny_file, TOKENS, lora=plain)
    assert np.array_equal(logits_of(tiny_file, TOKENS, lora=same), expected)
    with pytest.raises(UnsupportedError, match=name):
        Engine(tiny_file, lora=changed)
    with pytest.raises(UnsupportedError, match=name):
        merge_lora(tiny_file, lora=changed, output=tmp_path / "merged.gguf")
