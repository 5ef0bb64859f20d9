"""Models at their published sizes: files of holes, and llama.cpp's lists of their tensors."""

import re

import pytest
import transformers

from benchmarks.random_models import write_random_model
from llamaloom.config.engine import EngineOptions
from llamaloom.convert.hf.family import read_family
from llamaloom.convert.quantize.quant_rules import choose_types
from llamaloom.convert.quantize.quant_types import QUANTS
from llamaloom.engine.planning import plan_model
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from tests.architectures.cases import Case
from tests.architectures.families import CASES
from tests.llama_source import source_folder

OF_TRANSFORMERS = {c.architecture: c for c in reversed(CASES.values()) if isinstance(c, Case)}
# fmt: off
_NEMOTRON = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128,
    "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
}
_STEP = {
    "layer_types": ["full_attention", *3 * ["sliding_attention"]] * 11 + ["full_attention"],
    "partial_rotary_factors": [0.5, 1, 1, 1] * 11 + [0.5], "num_sliding_attention_heads": 96,
    "sliding_window": 512,
}
NOT_BY_DEFAULT = {
    "deepseek2": {"num_experts_per_tok": 6},
    "qwen4exp": {
        "output_gate_type": "sigmoid", "ple_layer_ids": [2], "eos_token_id": 248044,
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25,
    },
    "gemma-embedding": {"use_bidirectional_attention": True},
    "glm4moe": {"head_dim": 128},
    "afmoe": {"mup_enabled": True},
    "dots1": {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 2},
    "step35": {"text_config": _STEP},
    "mistral4": {"text_config": {"model_type": "mistral4"}},
    "lfm2moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron_h": {"hybrid_override_pattern": "M-M-M-M*-" * 5},
    "nemotron_h_moe": _NEMOTRON,
    "qwen2vl": {"text_config": {"num_hidden_layers": 8}},  # Its 80 need 44 GiB of memory.
}
"""The published settings that a default config lacks."""
_QWEN35 = {"head_dim": 256, "linear_num_key_heads": 16}
SNAPSHOTS = {
    "deepseek-v3.1": ("deepseek_v3", {}),
    "gemma-3-4b-it": ("gemma3_text", {}),
    "glm-4.6v": ("glm4_moe", {"head_dim": 128}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "meta-llama-3.1-70b-instruct": ("llama", {}),
    "nvidia-nemotron-3-nano-30b-a3b": ("nemotron_h", _NEMOTRON),
    "step-3.5-flash": ("step3p5", _STEP, "Step3p5ForCausalLM"),
    "qwen3-0.6b": ("qwen3", {}),
    "qwen3-14b": ("qwen3", {}),
    "qwen3-coder-next": ("qwen3_next", {}),
    "qwen3.5-397b-a17b": ("qwen3_5_moe_text", _QWEN35 | {
        "linear_num_value_heads": 64, "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    }),
    "qwen3.6-27b": ("qwen3_5_text", _QWEN35 | {"linear_num_value_heads": 48}),
}
"""Each one's type in transformers, and the settings that are not in its heading."""
HEADING = {
    "embd": "hidden_size", "ff": "intermediate_size", "vocab": "vocab_size",
    "layer": "num_hidden_layers", "head": "num_attention_heads", "head_kv": "num_key_value_heads",
    "expert": "num_experts",
}
# fmt: on


def family_of(folder, model_type, settings, model_class=None):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    config.architectures = [model_class or classes[type(config)].__name__]
    config.save_pretrained(folder)
    return read_family(folder, installed_plugins())


@pytest.mark.parametrize("architecture", OF_TRANSFORMERS)
def test_the_default_config_of_transformers_plans(architecture, tmp_path):
    """Those defaults are the sizes of one of the family's published models."""
    case, path = OF_TRANSFORMERS[architecture], tmp_path / "model.gguf"
    settings = NOT_BY_DEFAULT.get(architecture, {})
    family = family_of(tmp_path, case.model_type, settings, case.model_class)
    assert family.architecture == architecture
    keys = family.model.config.to_gguf()
    write_random_model(path, architecture, keys, "Q4_K_M", holes=True, optional=family.derived)
    with ModelFile(path) as file:
        plan = plan_model(file, installed_plugins(), EngineOptions(n_ctx=512), must_fit=False).plan
        assert {one.tensor.name for one in plan.weights.placements.values()} == set(file.tensors)


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_published_files_tensors_are_declared_and_quantized_alike(name, tmp_path):
    """A snapshot has each mix's usual type, and the tensors to which llama.cpp gives another."""
    heading, *sections = (source_folder() / f"tests/snapshots/{name}.schema").read_text().split("[")
    mixes = {}
    for section in sections:
        mix, usual, *others = section.upper().replace("]", "").split()
        mixes[mix] = usual, dict(zip(map(str.lower, others[::2]), others[1::2], strict=True))
    listed = {tensor for _, types in mixes.values() for tensor in types}

    sizes = {HEADING[key]: int(n) for key, n in re.findall(r"n_(\w+)=([1-9]\d*)", heading)}
    model_type, settings, *model_class = SNAPSHOTS[name]
    family = family_of(tmp_path, model_type, sizes | settings, *model_class)
    family.model.drop_absent(listed.__contains__)
    weights = dict(family.model.weights())
    assert listed <= weights.keys()

    kept = {n: w for n, w in weights.items() if n in listed or not (w.optional or w.tied_to)}
    shapes = {n: weight.shape for n, weight in kept.items()}
    keys = {f"{family.architecture}.{k}": v for k, v in family.model.config.to_gguf().items()}
    for mix in "Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "IQ4_XS", "IQ3_XXS":
        usual, types = mixes[mix]
        ours = choose_types(
            QUANTS[mix], shapes, keys | {"general.architecture": family.architecture}
        )
        assert listed <= ours.keys()
        assert {n: t.name for n, t in ours.items() if t.name != types.get(n, usual)} == {}, mix
