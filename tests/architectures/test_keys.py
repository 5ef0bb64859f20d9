"""A key that may change the arithmetic is applied, or its file is refused by the key's name."""

import functools
import math
import re

import gguf
import numpy as np
import pytest

from llamaloom import Engine, nn
from llamaloom.cli import main
from llamaloom.errors import UnsupportedError
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.loading.model_loader import bind_encoder, bind_model
from llamaloom.testing import check_family, tiny_config
from llamaloom.testing.peer import peer_rows
from llamaloom_architectures import llama
from tests.adapters import read_tensors
from tests.architectures.cases import YARN, rope
from tests.architectures.families import CASES, prepared
from tests.checkpoints import reference_logits, relative_error
from tests.models import PATHS, first_logits, logits_of, random_tokens, rewritten
from tests.vision.encoding import tiny

TOKENS = random_tokens(40)
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
USUAL_FACTOR = 1 + 0.1 * math.log(4)


def rows_of(path):
    """Whatever the model gives for `TOKENS`."""
    with Engine(path, n_ctx=256) as engine:
        if engine._model.runner.plan.model.is_encoder_decoder:
            return first_logits(engine, TOKENS)[None]
        name = "logits" if "logits" in engine.intermediate_names else "embeddings"
        return engine.intermediates(TOKENS, name)[name]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """From a case's name to transformers' model and its file."""
    return functools.cache(lambda name: prepared(name, tmp_path_factory.mktemp("family")))


@pytest.fixture
def edited(family, tmp_path):
    """A case's file with other keys, which are given without the architecture's name."""

    def edit(name, keys, tensors=None):
        keys = {f"{CASES[name].architecture}.{key}": value for key, value in keys.items()}
        output = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return rewritten(family(name)[1], output, keys=keys, tensors=tensors)

    return edit


@pytest.mark.parametrize(
    ("name", "key", "value", "others"),
    [
        ("llama", "a_key.of_next_year", 1, {}),
        ("llama", "width", 128, {}),
        ("llama", "attention.clamp_kqv", 8.0, {}),
        ("llama", "attention.clamp_kqv", [0.5, 0.5], {}),
        ("llama", "attention.max_alibi_bias", 8.0, {}),
        ("llama", "attention.rope_pattern", [True, False], {}),
        ("llama", "attention.rope_pattern", 3, {}),
        ("llama", "attention.sliding_window", 8, {}),
        ("llama", "classifier_free_guidance", True, {}),
        ("llama", "embedding_length_out", 64, {}),
        ("llama", "final_logit_softcapping", 30.0, {}),
        ("llama", "rope.dimension_sections", [6, 5, 5, 0], {}),
        ("llama", "rope.scaling.yarn_attn_factor", 0.5, YARN_KEYS),
        ("llama", "rope.scaling.yarn_truncate", False, YARN_KEYS),
        ("qwen2", "expert_count", 8, {}),
        ("qwen2", "rope.dimension_sections", [4, 4, 4, 4], {}),
        ("olmo3", "rope.freq_base_swa", 77.0, {}),
        ("mamba", "attention.causal", False, {}),
        ("lfm2", "decision.block_count", 1, {}),
        ("bert", "classifier.activation", "gelu", {}),
        ("bert", "classifier.pooling_type", 1, {}),
    ],
)
def test_a_key_that_is_not_applied_refuses_the_file(edited, name, key, value, others):
    with pytest.raises(UnsupportedError, match=re.escape(f".{key} = {value!r}.")):
        Engine(edited(name, others | {key: value}))


@pytest.mark.parametrize(
    ("name", "keys", "others"),
    [
        ("llama", {"tensor_data_layout": "Meta AI original pth"}, {}),
        ("llama", {"rope.scaling.finetuned": False, "attention.layer_norm_epsilon": 0.5}, {}),
        ("llama", {"attention.sliding_window": 1 << 20, "attention.causal": True}, {}),
        ("llama", {"rope.freq_base_swa": 77.0, "embedding_length_out": 128}, {}),
        ("llama", {"rope.scaling.yarn_attn_factor": USUAL_FACTOR}, YARN_KEYS),
        ("llama", {"rope.scaling.yarn_attn_factor": 1 / USUAL_FACTOR}, YARN_KEYS),
        ("qwen2", {"use_parallel_residual": True}, {}),
        ("gemma3", {"mm.tokens_per_image": 256, "vision.attention.head_count": 16}, {}),
        ("qwen2", {"expert_count": 0, "expert_feed_forward_length": 32}, {}),
        ("glm4moe", {"rope.dimension_sections": [2, 3, 3, 0]}, {}),
        ("qwen35", {"rope.section_order": "zyxt", "decision.temperature.choice": 0.7}, {}),
        ("mamba", {"feed_forward_length": 0, "attention.head_count": 0}, {}),
        ("bloom", {"attention.max_alibi_bias": 8.0}, {}),
    ],
)
def test_keys_that_change_nothing_are_accepted(edited, name, keys, others):
    assert np.array_equal(rows_of(edited(name, others | keys)), rows_of(edited(name, others)))


def test_every_key_of_gguf_is_declared_harmless_or_refused(tiny_file):
    """With a value that is neutral for none, only what is known to be harmless may pass."""
    groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
    names = {name for group in groups for name in vars(group).values() if isinstance(name, str)}
    names = {name.removeprefix("{arch}.") for name in names if name.startswith("{arch}.")}
    names -= {field.alias for field in llama.Config.model_fields.values()} | {"rope.scale_linear"}
    passed = set()
    for name in names:
        with ModelFile(tiny_file) as file:
            file.metadata[f"llama.{name}"] = 3
            file.encoded_metadata = lambda file=file: file.metadata
            try:
                bind_model(file, installed_plugins(), {})
                passed.add(name)
            except UnsupportedError as error:
                assert f"llama.{name} = 3" in str(error)
    assert len(names) > 50
    without_effect = "_swa", "classifier.", "decision.", "expert_", "yarn_", "temperature_length"
    assert {name for name in passed if not any(part in name for part in without_effect)} == {
        "attention.layer_norm_epsilon",
        "rope.scaling.finetuned",
        "tensor_data_layout",
    }


def test_rotated_weights_are_refused_and_a_copy_without_the_key_loads(tiny_file, tmp_path):
    keys = {"prism.hadamard.version": 1, "quantize.note": "x", "other.notes": 1}
    path = rewritten(tiny_file, tmp_path / "rotated.gguf", keys=keys)
    with pytest.raises(UnsupportedError, match=r"wrong: prism\.hadamard\.version = 1\.") as refusal:
        Engine(path)
    command = str(refusal.value).partition("llamaloom inspect")[2].split()
    names = {"FILE": str(path), "COPY": str(tmp_path / "copy.gguf")}
    assert not main(["inspect", *(names.get(word, word) for word in command)])
    assert np.array_equal(logits_of(names["COPY"], TOKENS), logits_of(tiny_file, TOKENS))


def test_a_family_may_declare_or_write_keys_of_its_own(tiny_file, tmp_path, monkeypatch):
    class Config(llama.Config):
        harmless_keys = ("note",)
        beta: float = nn.key("xielu.beta")

    written = {"llama.for_llama_cpp": 0.1}
    monkeypatch.setattr(llama.Model, "config_type", Config)
    monkeypatch.setattr(llama.Model, "prepare_conversion", lambda *_: written)
    keys = written | {"llama.note": "x", "llama.rope.scaling.finetuned": False, "xielu.beta": 0.5}
    with ModelFile(rewritten(tiny_file, tmp_path / "own.gguf", keys=keys)) as file:
        assert bind_model(file, installed_plugins(), {}).config.beta == 0.5
        written["llama.for_llama_cpp"] = 0.2
        with pytest.raises(UnsupportedError, match="for_llama_cpp"):
            bind_model(file, installed_plugins(), {})


def test_an_encoders_keys_are_checked_too(tmp_path):
    def bound(keys):
        with ModelFile(rewritten(tiny("llava").mmproj, tmp_path / "other.gguf", keys=keys)) as file:
            return bind_encoder(file, installed_plugins())

    old = {
        "clip.has_text_encoder": False,
        "clip.has_llava_projector": True,
        "clip.vision.image_crop_resolution": 224,
        "clip.vision.mm_patch_merge_type": "flat",
        "clip.vision.mm_projector_type": "mlp2x_gelu",
    }
    assert bound(old).config == bound({}).config.model_copy(update={"joining": "flat"})
    for key in "clip.vision.attention.head_dim", "clip.vision.window_size", "clip.use_relu":
        with pytest.raises(UnsupportedError, match=f"{key} = 3"):
            bound({key: 3})


def sectioned_glm4(family, edited):
    """As llama.cpp's converter writes GLM-4.1V: each head's even rotated rows precede its odd."""
    tensors, order = {}, [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)]
    for name, values in read_tensors(family("glm4")[1]).items():
        if re.search(r"attn_[qk]\.", name):
            tensors[name] = values.reshape(len(values) // 32, 32, -1)[:, order].reshape(
                values.shape
            )
    return edited("glm4", {"rope.dimension_sections": [2, 3, 3, 0]}, tensors)


def test_glm4_with_mrope_gives_transformers_logits(family, edited):
    expected = reference_logits(family("glm4")[0], TOKENS)
    assert relative_error(rows_of(sectioned_glm4(family, edited)), expected) < 0.01


@pytest.mark.parametrize("path", ["own kernels", "ggml plain"])
def test_lfm2_that_is_not_causal_looks_both_ways_within_each_text(
    family, edited, path, monkeypatch
):
    import torch

    model = family("lfm2")[0]

    def centered(layer, hidden_states, **_):
        before, after, x = layer.in_proj(hidden_states).transpose(1, 2).chunk(3, 1)
        weight = layer.conv.weight
        mixed = torch.nn.functional.conv1d(before * x, weight, padding=1, groups=len(weight))
        return layer.out_proj((after * mixed).transpose(1, 2))

    monkeypatch.setattr(type(model.model.layers[0].conv), "forward", centered)
    monkeypatch.setattr(model.config, "is_causal", False, raising=False)
    texts = [TOKENS, TOKENS[:1], TOKENS[5:12]]
    with torch.no_grad():
        expected = [model.model(torch.tensor([text])).last_hidden_state[0] for text in texts]
    projection = np.random.default_rng(0).normal(size=(32, 128)).astype(np.float32)
    plain = edited("lfm2", {"attention.causal": False})
    keys = {"attention.causal": False, "embedding_length_out": 32}
    colbert = edited("lfm2", keys, {"dense_2.weight": projection})
    for file, matrix in (plain, np.eye(128)), (colbert, projection):
        with Engine(file, **PATHS[path]) as engine:
            found = np.concatenate(engine.embed(texts, pooling="none", normalize=False))
        assert relative_error(found, np.concatenate(expected) @ matrix.T) < 0.01


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("glm4", {"rope.dimension_sections": [2, 3, 3, 0]}),
        ("glm4moe", {"rope.dimension_sections": [2, 3, 3, 0]}),
        ("lfm2", {"attention.causal": False}),
        ("gpt-oss with yarn", {"rope.scaling.yarn_truncate": True}),
    ],
)
def test_llama_cpp_applies_a_key_alike(edited, name, keys):
    path = edited(name, keys)
    theirs = peer_rows(path, TOKENS, context=256, embeddings=False)
    assert relative_error(rows_of(path), theirs) < 0.01


@pytest.mark.peer
def test_llama_cpp_applies_the_window_of_lfm2_alike(family, tmp_path):
    path, key = tmp_path / "window.gguf", "lfm2.attention.sliding_window=int:8"
    assert not main(["inspect", str(family("lfm2")[1]), "-o", str(path), "--set", key])
    theirs = peer_rows(path, TOKENS, context=256, embeddings=False)
    assert relative_error(rows_of(path), theirs) < 0.01


def test_lfm2_has_its_window_in_every_layer_of_attention(edited):
    with ModelFile(edited("lfm2", {"attention.sliding_window": 8})) as file:
        layers = bind_model(file, installed_plugins(), {}).layers_of(nn.Attention)
    assert [layer.window for layer in layers] == [8]


def test_smollm3_takes_the_layers_that_have_rope_from_the_file(family, edited, monkeypatch):
    model, pattern = family("smollm3")[0], [False, True, True, True]
    for layer, rotates in zip(model.model.layers, pattern, strict=True):
        monkeypatch.setattr(layer.self_attn, "use_rope", rotates)
    found = rows_of(edited("smollm3", {"attention.rope_pattern": pattern}))
    assert relative_error(found, reference_logits(model, TOKENS)) < 0.01


def test_mistrals_own_yarn_in_a_llama_file(tmp_path):
    model, path = prepared("mistral", tmp_path, **rope("yarn", **YARN, attention_factor=1.0))
    keys = {"llama.rope.scaling.attn_factor": None, "llama.rope.scaling.yarn_log_multiplier": 1.0}
    found = rows_of(rewritten(path, tmp_path / "other.gguf", keys=keys))
    assert relative_error(found, reference_logits(model, TOKENS)) < 0.01


def test_a_modernbert_classifier_has_its_own_activation():
    case = CASES["modern-bert, ranking"]
    config = tiny_config(case.model_type, **case.settings, classifier_activation="silu")
    assert check_family(config, model_class=case.model_class, peer=False)["scores"] < 0.01
