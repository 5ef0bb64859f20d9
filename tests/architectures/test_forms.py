"""Other forms that files and checkpoints take, each against the usual one."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom import Engine
from llamaloom.modelfile import ModelFile
from tests.architectures.families import prepared
from tests.checkpoints import reference_logits, relative_error
from tests.models import converted, logits_of, random_tokens, rewritten

TOKENS = random_tokens(30)


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def assert_same(path, **changes):
    other = rewritten(path, path.with_name("other.gguf"), **changes)
    assert relative_error(logits_of(other, TOKENS), logits_of(path, TOKENS)) < 0.01


def test_fused_projections_and_experts(tmp_path):
    _, path = prepared("qwen2moe", tmp_path)
    own, changes = tensors_of(path), {}
    for layer in range(2):
        for whole, parts, axis in (
            ("attn_qkv.weight", [f"attn_{x}.weight" for x in "qkv"], 0),
            ("attn_qkv.bias", [f"attn_{x}.bias" for x in "qkv"], 0),
            ("ffn_gate_up_exps.weight", ["ffn_gate_exps.weight", "ffn_up_exps.weight"], 1),
        ):
            names = [f"blk.{layer}.{part}" for part in parts]
            changes |= dict.fromkeys(names)
            changes[f"blk.{layer}.{whole}"] = np.concatenate([own[n] for n in names], axis)
    assert_same(path, tensors=changes)


def test_deepseek_from_before_the_latent_memory(tmp_path):
    _, path = prepared("deepseek v2", tmp_path)
    own, changes = tensors_of(path), {}
    for layer in range(3):
        k, v = (f"blk.{layer}.attn_{x}_b.weight" for x in "kv")
        both = np.concatenate([own[k].swapaxes(1, 2), own[v]], 1).reshape(-1, 64)
        changes |= {k: None, v: None, f"blk.{layer}.attn_kv_b.weight": both}
    keys = {
        "key_length_mla": None,
        "value_length_mla": None,
        "key_length": 48,
        "value_length": 48,
        "head_count_kv": 4,
    }
    assert_same(
        path, tensors=changes, keys={f"deepseek2.attention.{k}": v for k, v in keys.items()}
    )


def test_qwen3next_with_one_input_projection(tmp_path):
    model, path = prepared("qwen3next", tmp_path)
    changes = {}
    for layer in 0, 2:
        whole = model.model.layers[layer].linear_attn.in_proj_qkvz.weight.detach().numpy()
        changes |= {f"blk.{layer}.{n}.weight": None for n in ("attn_qkv", "attn_gate")}
        changes[f"blk.{layer}.ssm_in.weight"] = whole
    assert_same(path, tensors=changes)


def test_experts_in_mxfp4_convert_as_transformers_reads_them(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, _ = prepared("gpt-oss", tmp_path)
    folder, random = tmp_path / "checkpoint", np.random.default_rng(0)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        scales = random.integers(120, 123, (experts, outputs, inputs // 32), np.uint8)
        blocks = random.integers(0, 256, (*scales.shape, 16), np.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        model.get_parameter(name).data.copy_(values)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    exact, small = (converted(folder, tmp_path / f"{q}.gguf", q) for q in ("F32", "F16"))
    assert relative_error(logits_of(exact, TOKENS[:4]), reference_logits(model, TOKENS[:4])) < 0.01
    name = "blk.0.ffn_up_exps.weight"
    with ModelFile(small) as file:
        assert file.tensors[name].type.name == "MXFP4"
    assert np.array_equal(
        gguf.dequantize(tensors_of(small)[name], gguf.GGMLQuantizationType.MXFP4),
        tensors_of(exact)[name],
    )


def test_qwen3_embeds_and_reranks(tmp_path):
    import torch
    import transformers

    model, path = prepared("qwen3", tmp_path)
    with Engine(path) as engine, torch.no_grad():
        expected = model.model(torch.tensor([TOKENS])).last_hidden_state[0, -1:].numpy()
        assert (
            relative_error(engine.embed([TOKENS], pooling="last", normalize=False), expected) < 0.01
        )
    folder = (tmp_path / "checkpoint").rename(tmp_path / "Qwen3-Reranker")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    with ModelFile(path := converted(folder, path)) as file:
        text = file.metadata["tokenizer.chat_template.rerank"].format(
            query="fox?", document="A dog"
        )
    with Engine(path) as engine:
        yes, no = reference_logits(model, engine.tokenize(text))[
            -1, tokenizer.convert_tokens_to_ids(["yes", "no"])
        ]
        assert np.ravel(engine.rerank("fox?", ["A dog"]))[0] == pytest.approx(
            1 / (1 + np.exp(no - yes)), abs=0.002
        )


def test_embeddinggemma_keeps_its_dense_modules(tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as models

    prepared("gemma-embedding", tmp_path)
    (tmp_path / "checkpoint" / "chat_template.jinja").unlink()  # It would be applied.
    dense = (
        models.Dense(*sizes, bias=False, activation_function=torch.nn.Identity())
        for sizes in ((128, 64), (64, 128))
    )
    whole = SentenceTransformer(
        modules=[models.Transformer(str(tmp_path / "checkpoint")), models.Pooling(128), *dense]
    )
    whole.tokenizer.pad_token = "<|endoftext|>"
    whole.save(str(tmp_path / "whole"))
    with Engine(converted(tmp_path / "whole", tmp_path / "whole.gguf")) as engine:
        assert (
            relative_error(
                engine.embed(["A fox."]), whole.encode(["A fox."], normalize_embeddings=True)
            )
            < 0.01
        )


def test_deepseek_v3_with_no_key_for_its_gate(tmp_path):
    assert_same(prepared("deepseek v3", tmp_path)[1], keys={"deepseek2.expert_gating_func": None})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"sliding_window": 4}),
        (
            "qwen2",
            {
                "sliding_window": 4,
                "use_sliding_window": None,
                "layer_types": None,
                "max_window_layers": 0,
            },
        ),
        ("qwen3", {"is_causal": False}),
        ("mixtral", {"rope_parameters": None}),
        ("command-r", {"logit_scale": None}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("falcon mamba", {"expand": 16, "time_step_rank": "auto"}),
    ],
)
def test_a_config_with_other_keys_means_what_it_does_to_transformers(name, changes, tmp_path):
    model, _ = prepared(name, tmp_path)
    path = tmp_path / "checkpoint" / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({k: v for k, v in config.items() if k not in changes or v is not None})
    )
    expected = reference_logits(type(model).from_pretrained(path.parent), TOKENS[:12])
    found = logits_of(converted(path.parent, tmp_path / "other.gguf"), TOKENS[:12])
    assert relative_error(found, expected) < 0.01


def test_an_output_of_its_own_counts_although_the_config_says_tied(tmp_path):
    model, _ = prepared("gemma", tmp_path)
    folder = tmp_path / "checkpoint"
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"][::-1].copy()
    save_file(stored, folder / "model.safetensors")
    expected = reference_logits(type(model).from_pretrained(folder), TOKENS)
    assert (
        relative_error(logits_of(converted(folder, tmp_path / "own.gguf"), TOKENS), expected) < 0.01
    )
