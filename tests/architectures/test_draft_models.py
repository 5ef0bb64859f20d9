"""Draft heads that have files of their own: EAGLE-3, Gemma 4's assistant and a lone MTP layer."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from llamaloom import Engine, tools
from llamaloom.errors import InputError, ModelFileError
from llamaloom.testing import tiny_config
from llamaloom.testing.checkpoints import save_tokenizer, scramble
from llamaloom.testing.reference import row_errors
from tests.adapters import read_tensors
from tests.architectures.cases import FULL, LOCAL, CustomCase, layers
from tests.architectures.families import CASES, prepared
from tests.architectures.llama_cpp_converter import their_file
from tests.architectures.mtp import our_drafts, with_mtp
from tests.engine.llama_cpp_drafts import their_drafts
from tests.engine.test_drafting import GREEDY, PROMPTS, eager  # noqa: F401
from tests.models import converted, random_tokens, rewritten

PROMPT, FOLLOWING = random_tokens(40), random_tokens(3, seed=1)
KNOWN = np.sort(np.random.default_rng(0).choice(320, 96, replace=False))
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
}
_LAYER = {
    "{input_layernorm,hidden_norm,post_attention_layernorm}.weight": (128,),
    "self_attn.q_proj.weight": (128, 256),
    "self_attn.{k,v}_proj.weight": (64, 256),
    "self_attn.o_proj.weight": (128, 128),
    "mlp.{gate,up}_proj.weight": (96, 128),
    "mlp.down_proj.weight": (128, 96),
}
_ENDS = {"fc.weight": (128, 384), "norm.weight": (128,), "lm_head.weight": (96, 128)}
EAGLES = {
    "original": CustomCase(
        "eagle3",
        SIZES | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
        {f"midlayer.{name}": shape for name, shape in _LAYER.items()} | _ENDS,
    ),
    "speculators": CustomCase(
        "eagle3",
        {"architectures": ["Eagle3Speculator"], "transformer_layer_config": SIZES}
        | {"norm_before_residual": True, "norm_before_fc": True}
        | {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]},
        {f"layers.0.{name}": shape for name, shape in _LAYER.items()}
        | _ENDS
        | {"embed_tokens.weight": (320, 128), "input_norm.weight": (384,)},
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return prepared("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=8)[1]


def eagle(name, folder, **options):
    """As they are published, with no tokenizer and with a third of the tokens."""
    EAGLES[name].save(checkpoint := folder / "eagle")
    for file in checkpoint.glob("tokenizer*"):
        file.unlink()
    tensors = {n: v.copy() for n, v in load_file(checkpoint / "model.safetensors").items()}
    tensors |= {"d2t": KNOWN - np.arange(96), "t2d": np.isin(np.arange(320), KNOWN)}
    (checkpoint / "model.safetensors").unlink()
    save_file(tensors, checkpoint / "model.safetensors")
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 96}))
    tools.convert(checkpoint, folder / "eagle.gguf", "F32", **options)
    return folder / "eagle.gguf"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The target and its file, and the assistant and its file. That has half the heads."""
    model, path = prepared("gemma4", folder := tmp_path_factory.mktemp("gemma"))
    small = {"hidden_size": 64, "num_attention_heads": 2, "num_kv_shared_layers": 3}
    small |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    settings = CASES["gemma4"].settings | layers(LOCAL, LOCAL, FULL) | small
    text = tiny_config("gemma4_text", **settings | {"use_double_wide_mlp": False})
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=128)
    torch.manual_seed(0)
    assistant = scramble(transformers.Gemma4AssistantForCausalLM(config))
    assistant.save_pretrained(folder / "assistant")
    save_tokenizer(folder / "assistant")
    return model, path, assistant, converted(folder / "assistant", folder / "assistant.gguf")


def check_answers(path, head):
    """Return all draft tokens."""
    options, tokens = GREEDY | {"max_tokens": 16, "logprobs": 1}, set()
    with Engine(path, draft_max=0) as engine:
        plain = engine.generate(PROMPTS, **options)
    with Engine(path, draft_model=head, lookup=False, draft_max=3) as engine:
        scheduler = engine._model.loop.batch_scheduler
        propose = scheduler.speculator.propose

        def proposing(*arguments):
            drafts = propose(*arguments)
            tokens.update(*drafts.values())
            return drafts

        scheduler.speculator.propose = proposing
        answers = engine.generate(PROMPTS, **options)
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    assert len(tokens) > 10
    return tokens


@pytest.mark.peer
@pytest.mark.parametrize("name", EAGLES)
def test_eagle_drafts_are_llama_cpps_from_our_file_and_from_its_own(name, llama, tmp_path):
    target = {"target_model_dir": llama.with_name("checkpoint")}
    ours = eagle(name, tmp_path, **target)
    expected = their_drafts(llama, PROMPT, FOLLOWING, head=ours)
    assert np.array_equal(np.flatnonzero(np.isfinite(expected[0])), KNOWN)
    bare = eagle(name, tmp_path / "bare")
    for head in ours, bare, their_file(tmp_path / "eagle", ours, **target):
        found = our_drafts(llama, PROMPT, FOLLOWING, draft_model=head)
        assert row_errors(found, expected[:, KNOWN]).max() < 2e-3


@pytest.mark.usefixtures("eager", "own_products")
def test_an_eagle_checkpoint_drafts_its_own_tokens_and_changes_no_answer(
    llama, tmp_path, monkeypatch
):
    eagle("original", tmp_path)
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path / "cache"))
    assert check_answers(llama, tmp_path / "eagle") <= set(KNOWN)


def test_the_assistants_drafts_are_those_of_transformers(gemma):
    model, path, assistant, head = gemma
    with torch.no_grad():
        done = model.model(torch.tensor([PROMPT]), return_shared_kv_states=True)
        hidden, shared, expected = done.last_hidden_state[:, -1:], dict(done.shared_kv_states), []
        shared[LOCAL] = [part[:, :, -model.config.sliding_window :] for part in shared[LOCAL]]
        for token in FOLLOWING:
            both = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
            place = torch.tensor([[len(PROMPT)]])
            step = assistant(inputs_embeds=both, position_ids=place, shared_kv_states=shared)
            hidden = step.last_hidden_state
            expected.append(step.logits[0, 0].numpy())
    for options in {}, {"kernels": True}, {"kernels": False, "flash_attn": True}:
        found = our_drafts(path, PROMPT, FOLLOWING, draft_model=head, **options)
        assert row_errors(found, np.array(expected)).max() < 0.01


@pytest.mark.peer
def test_the_assistants_drafts_are_llama_cpps_within_its_window(gemma):
    """Beyond it, llama.cpp sees one token fewer than transformers."""
    _, path, _, ours = gemma
    expected = their_drafts(path, PROMPT[:22], FOLLOWING, head=ours, shares_cache=True)
    for head in ours, their_file(ours.with_name("assistant"), ours):
        found = our_drafts(path, PROMPT[:22], FOLLOWING, draft_model=head)
        assert row_errors(found, expected).max() < 2e-3


@pytest.mark.usefixtures("eager", "own_products")
def test_the_assistant_changes_no_answer(gemma):
    check_answers(gemma[1], gemma[3])


def test_an_mtp_layer_drafts_from_a_file_of_its_own(tmp_path):
    whole = with_mtp("qwen35", tmp_path)
    names = [t.name for t in gguf.GGUFReader(whole).tensors if t.name.startswith("blk.")]
    blocks = dict.fromkeys(name for name in names if not name.startswith("blk.3."))
    head = rewritten(whole, tmp_path / "mtp.gguf", tensors=blocks)
    found = our_drafts(prepared("qwen35", tmp_path / "a")[1], PROMPT, FOLLOWING, draft_model=head)
    assert np.array_equal(found, our_drafts(whole, PROMPT, FOLLOWING, mtp=True))


@pytest.mark.peer
def test_deepseek4s_own_file_for_mtp_drafts_as_in_llama_cpp(tmp_path):
    _, path = prepared("deepseek4", tmp_path, num_experts_per_tok=8)
    random, stored = np.random.default_rng(0), read_tensors(path)
    tensors = {name: None for name in stored if name.startswith("blk.")}
    for name, values in stored.items():  # The attention of the first layer, and a later MLP.
        like = "blk.1." if "ffn" in name or "exp_probs" in name else "blk.0."
        if name.startswith((like, "output_hc")):
            tensors[name.replace(like, "blk.3.")] = random.permutation(values)
    for name in "enorm", "hnorm", "shared_head_norm":
        tensors[f"blk.3.nextn.{name}.weight"] = random.uniform(0.5, 1.5, 128).astype(np.float32)
    tensors["blk.3.nextn.eh_proj.weight"] = random.normal(0, 0.1, (128, 256)).astype(np.float32)
    keys = {"block_count": np.uint32(4), "nextn_predict_layers": np.uint32(1)}
    keys |= {"attention.compress_ratios": [0, 4, 128, 0]}
    keys |= dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [1.5] * 4)
    keys = {f"deepseek4.{key}": value for key, value in keys.items()}
    wide = {"deepseek4.embedding_length_out": np.uint32(512)}
    path = rewritten(path, tmp_path / "target.gguf", keys=wide)
    head = rewritten(path, tmp_path / "mtp.gguf", keys=keys, tensors=tensors)
    expected = their_drafts(path, PROMPT, FOLLOWING, head=head)
    assert row_errors(our_drafts(path, PROMPT, FOLLOWING, draft_model=head), expected).max() < 2e-3


def test_a_head_that_does_not_belong_is_refused(llama, gemma, tmp_path):
    head = eagle("speculators", tmp_path)
    beyond = rewritten(head, tmp_path / "beyond.gguf", tensors={"d2t": KNOWN + 300})
    fewer = rewritten(head, tmp_path / "fewer.gguf", tensors={"d2t": KNOWN[:50]})
    for path, options, said in (
        (gemma[1], {"draft_model": head}, r"reads the layers \[1, 2, 5\], and the model has 4"),
        (llama, {"draft_model": gemma[3]}, "is for a Gemma 4"),
        (llama, {"draft_model": beyond}, "not among the model's 320"),
        (llama, {"draft_model": fewer}, "96 logits for 50 tokens"),
        (llama, {"draft_model": head, "draft_ctx": 64}, "Leave out -ngld"),
        (llama, {"draft_model": head, "mtp": True}, "one draft head"),
        (head, {}, "is a draft head, not a whole model"),
    ):
        with pytest.raises((InputError, ModelFileError), match=said):
            Engine(path, **options)
