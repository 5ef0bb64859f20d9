import numpy as np
import pytest

from llamaloom import Llama
from tests.checkpoints import reference_logits, relative_error, save_checkpoint
from tests.models import PATHS, converted, logits_of, random_tokens


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": ("llama", {}),
    "one key-value head each": ("llama", {"num_key_value_heads": 4, "head_dim": 16}),
    "tied embeddings": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear scaling": ("llama", rope("linear", factor=4.0)),
    "yarn": ("llama", rope("yarn", **YARN)),
    "tuned yarn": ("llama", rope("yarn", **YARN, beta_fast=8, beta_slow=2, attention_factor=0.9)),
    "llama 3 scaling": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "qwen3": ("qwen3", {}),
    "qwen3 tied with yarn": ("qwen3", {"tie_word_embeddings": True, **rope("yarn", **YARN)}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_random_model_gives_transformers_logits(family, tmp_path):
    model_type, settings = FAMILIES[family]
    reference = save_checkpoint(tmp_path / "checkpoint", model_type, **settings)
    path = converted(tmp_path / "checkpoint", tmp_path / "model.gguf")
    tokens = random_tokens(300)  # Past the first block of KV memory.
    expected = reference_logits(reference, tokens)
    for options in PATHS.values():
        assert relative_error(logits_of(path, tokens, **options), expected) < 0.01
    assert relative_error(logits_of(path, tokens, chunk=1), expected) < 0.01


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_tiny_random_model_gives_transformers_greedy_tokens(model_type, tmp_path):
    reference = save_checkpoint(tmp_path / "checkpoint", model_type)
    path = converted(tmp_path / "checkpoint", tmp_path / "model.gguf", "F16")
    expected = random_tokens(8)
    for _ in range(16):
        expected.append(int(reference_logits(reference, expected)[-1].argmax()))
    seen = []
    with Llama(path, verbose=False) as model:
        model(expected[:8], temperature=0, stopping_criteria=lambda ids, _: seen.append(list(ids)))
    assert seen[-1] == expected


@pytest.mark.parametrize(
    "mistake", [{"rope_freq_base": 9000.0}, {"rope_freq_scale": 0.95}, {"yarn_attn_factor": 1.05}]
)
def test_the_comparison_notices_a_slightly_wrong_rotation(mistake, tmp_path):
    reference = save_checkpoint(tmp_path / "checkpoint")
    path = converted(tmp_path / "checkpoint", tmp_path / "model.gguf")
    tokens = random_tokens(100)
    assert (
        relative_error(logits_of(path, tokens, **mistake), reference_logits(reference, tokens))
        > 0.02
    )


def test_rope_options_do_what_the_same_settings_in_a_checkpoint_do(tiny_file, tmp_path):
    reference = save_checkpoint(tmp_path, **rope("yarn", **YARN, beta_fast=8))
    tokens = random_tokens(100)
    ours = logits_of(
        tiny_file,
        tokens,
        rope_scaling="yarn",
        rope_freq_base=500,
        rope_freq_scale=0.25,
        yarn_orig_ctx=256,
        yarn_beta_fast=8,
    )
    assert relative_error(ours, reference_logits(reference, tokens)) < 0.01


@pytest.fixture(scope="module")
def smollm(smollm_folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    question = [{"role": "user", "content": "Why is the sky blue? Answer in 2 or 3 sentences."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
    answer = tokenizer.decode(tokens[inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return prompt, answer, tokens, reference_logits(model, tokens)


@pytest.mark.parametrize("path", [path for path in PATHS if path != "own attention"])
@pytest.mark.parametrize("chunk", [None, 1], ids=["prompt", "token by token"])
def test_smollm_gives_transformers_logits(smollm, smollm_f16, chunk, path):
    *_, tokens, expected = smollm
    ours = logits_of(smollm_f16, tokens, chunk=chunk, **PATHS[path])
    assert relative_error(ours, expected) < 0.01
    assert np.array_equal(ours.argmax(-1)[-41:-1], tokens[-40:])


def test_smollm_in_f32_gives_transformers_logits_without_repacking(smollm, smollm_folder, tmp_path):
    """In F16, ggml's products round the activations too, and one token here is then 1.6% off."""
    *_, tokens, expected = smollm
    path = converted(smollm_folder, tmp_path / "model.gguf")
    assert relative_error(logits_of(path, tokens, repack=False), expected) < 0.01


def test_smollm_gives_transformers_greedy_text(smollm, smollm_f16):
    prompt, answer, *_ = smollm
    with Llama(smollm_f16, verbose=False) as model:
        assert model(prompt, temperature=0, max_tokens=40)["choices"][0]["text"] == answer
