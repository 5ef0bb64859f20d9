"""Qwen4-Exp's n-grams, DeepSeek V4's published form, and what several streams change."""

import json
import re

import numpy as np
import pytest

from llamaloom import Engine, tools
from llamaloom.errors import ConversionError
from llamaloom.modelfile import ModelFile
from llamaloom.testing.reference import row_errors
from tests.adapters import read_tensors, write_tensors
from tests.architectures.cases.streams import CSA, HCA
from tests.architectures.families import prepared
from tests.architectures.llama_cpp_converter import their_file
from tests.architectures.test_their_files import exact_rows
from tests.checkpoints import reference_logits, relative_error
from tests.models import converted, force, logits_of, random_tokens, rewritten

END, TABLE = 2, "per_layer_token_embd.weight"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Each token has every expert, so that rounding chooses none."""
    return prepared("qwen4exp", tmp_path_factory.mktemp("qwen4exp"), num_experts_per_tok=8)


def changed(checkpoint, folder, change, settings):
    """A copy whose tensors are what `change` gives for each, by name. None removes a setting."""
    from safetensors.torch import load_file, save_file

    folder.mkdir()
    for path in checkpoint.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    old = load_file(checkpoint / "model.safetensors")
    new = {name: one for pair in old.items() for name, one in change(*pair).items()}
    save_file(new, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )
    return folder


def test_an_ngram_does_not_reach_past_an_end_of_text(qwen):
    model, path = qwen
    tokens = [7, END, 8, 9, 10, END, END, 11, END, 12, 13, 14]
    for chunk in None, 1, 2:
        found = logits_of(path, tokens, chunk=chunk)
        assert relative_error(found, reference_logits(model, tokens)) < 0.01


@pytest.mark.parametrize("options", [{"overlap": True, "lookup": False}, {"lookup": True}], ids=str)
def test_ngrams_and_blocks_survive_overlap_and_rejected_drafts(qwen, options):
    phrase = random_tokens(12, below=250)
    said = [*phrase[:5], 40, *phrase[:7], 41, 42, *phrase[:3], 43]

    def answer(**options):
        with Engine(qwen[1], n_ctx=256, **options) as engine:
            choose, rows = force(said), []

            def record(history, logits):
                rows.append(logits.copy())
                return choose(history, logits)

            result = engine.generate(phrase * 5, max_tokens=len(said), logits_processor=record)
            return np.array(rows), result.usage

    (expected, _), (found, usage) = answer(lookup=False, overlap=False), answer(**options)
    assert np.array_equal(found, expected)
    assert (usage.drafted_tokens > usage.accepted_tokens > 0) == options["lookup"]


def test_the_shards_of_an_fp8_table_share_their_scale(qwen, tmp_path):
    import torch

    def to_fp8(name, values):
        if ".shard_" not in name:
            return {name: values}
        scale = re.sub(r"shard_\d+\.weight", "weight_scale", name)
        return {name: (values * 64).to(torch.float8_e4m3fn), scale: torch.tensor([1 / 64])}

    folder = changed(qwen[1].with_name("checkpoint"), tmp_path / "fp8", to_fp8, FP8)
    ours, plain = converted(folder, tmp_path / "model.gguf"), read_tensors(qwen[1])[TABLE]
    np.testing.assert_allclose(read_tensors(ours)[TABLE], plain, rtol=0.07, atol=1e-4)


def test_a_tables_scale_is_applied(qwen, tmp_path):
    tensors = {TABLE: read_tensors(qwen[1])[TABLE] / 4}
    tensors["per_layer_token_embd.scale"] = np.array([4], np.float32)
    scaled, tokens = rewritten(qwen[1], tmp_path / "a.gguf", tensors=tensors), random_tokens(9)
    assert np.array_equal(logits_of(scaled, tokens), logits_of(qwen[1], tokens))


def test_hashes_that_do_not_follow_from_the_config_are_refused(qwen, tmp_path):
    checkpoint = qwen[1].with_name("checkpoint")
    folder = changed(checkpoint, tmp_path / "other", lambda n, x: {n: x}, {"seed": 5})
    with pytest.raises(ConversionError, match="layer_multipliers is not what follows from"):
        converted(folder, tmp_path / "model.gguf")


def test_a_control_vector_is_added_to_each_stream(qwen, tmp_path):
    (model, path), tokens = qwen, random_tokens(20)
    direction = np.random.default_rng(0).normal(size=128).astype(np.float32)
    vector = write_tensors(tmp_path / "vector.gguf", "controlvector", {"direction.1": direction})
    plain, streams = reference_logits(model, tokens), np.tile(direction, 4)
    with model.model.layers[1].register_forward_hook(lambda *x: x[2] + x[2].new_tensor(streams)):
        expected = reference_logits(model, tokens)
    assert relative_error(plain, expected) > 0.1
    assert relative_error(logits_of(path, tokens, control_vector=vector), expected) < 0.01


def test_a_control_vector_is_made_from_the_mean_of_the_streams(qwen, tmp_path):
    texts, vector = (["The quick fox"], ["The lazy fox"]), tmp_path / "vector.gguf"
    with Engine(qwen[1]) as engine:
        pair = [engine.tokenize(text)[:3] for [text] in texts]
        texts = [[engine.detokenize(tokens)] for tokens in pair]
        plus, minus = (engine.intermediates(tokens, "blk.0")["blk.0"] for tokens in pair)
    tools.control_vector(qwen[1], *texts, vector, method="mean", n_threads=1)
    mean = (plus - minus).mean((0, 1))
    assert relative_error(read_tensors(vector)["direction.1"], mean / np.linalg.norm(mean)) < 0.01


def test_deepseek4_attends_to_many_heavily_compressed_blocks(tmp_path):
    sizes = {"compress_rates": {CSA: 4, HCA: 6}, "sliding_window": 5, "num_experts_per_tok": 8}
    (model, path), tokens = prepared("deepseek4", tmp_path, **sizes), random_tokens(45)
    for chunk in None, 7:
        found = logits_of(path, tokens, chunk=chunk)
        assert relative_error(found, reference_logits(model, tokens)) < 0.01


def test_deepseek4s_published_form_converts_as_with_llama_cpp(tmp_path):
    """It has names of its own, experts in MXFP4, other matrices in FP8, and older settings."""
    import torch

    def published(name, values):
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
        scale, shape = name.removesuffix("weight") + "scale", values.shape
        if ".experts." in name:
            codes = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8)
            powers = torch.randint(121, 124, (shape[0], shape[1] // 32), dtype=torch.uint8)
            return {name: codes, scale: powers.view(torch.float8_e8m0fnu)}
        if ".wq_b." in name:
            powers = torch.randint(122, 125, (shape[0] // 128, 1), dtype=torch.uint8)
            return {
                name: (values * 16).to(torch.float8_e4m3fn),
                scale: powers.view(torch.float8_e8m0fnu),
            }
        return {name: values}

    settings = FP8 | dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates"))
    settings |= dict.fromkeys(("rope_parameters", "partial_rotary_factor"))
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
    settings |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": yarn}
    _, plain = prepared("deepseek4", tmp_path, num_experts_per_tok=8)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        folder = changed(tmp_path / "checkpoint", tmp_path / "published", published, settings)
    ours = converted(folder, tmp_path / "ours.gguf")
    with ModelFile(ours) as file, ModelFile(plain) as saved:
        keys = [key for key in saved.metadata if key.startswith("deepseek4.")]
        assert all(np.array_equal(file.metadata[key], saved.metadata[key]) for key in keys)
    theirs = their_file(folder, ours)  # It has rounded the FP8 matrices to Q8_0.
    exact = {name: values for name, values in read_tensors(ours).items() if "attn_q_b" in name}
    assert all(relative_error(read_tensors(theirs)[name], exact[name]) < 0.01 for name in exact)
    experts = {name: values for name, values in read_tensors(theirs).items() if "_exps" in name}
    theirs = rewritten(theirs, tmp_path / "exact.gguf", tensors=exact | experts)
    assert np.max(row_errors(exact_rows(theirs), exact_rows(ours))) < 0.001
    with ModelFile(converted(folder, tmp_path / "small.gguf", "Q8_0")) as file:
        assert file.tensors["blk.0.ffn_up_exps.weight"].type.name == "MXFP4"
