import base64
import inspect
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from llamaloom import llama_cpp
from llamaloom.errors import LlamaloomWarning, StateError
from tests.checkpoints import reference_logits, relative_error, save_checkpoint
from tests.models import converted, force, logits_of, random_tokens


@pytest.fixture
def model(tiny_file):
    with llama_cpp.Llama(str(tiny_file), n_ctx=64, logits_all=True, verbose=False) as model:
        yield model


def test_its_accessors_are_methods_and_its_text_is_bytes(model):
    assert (model.n_ctx(), model.n_vocab(), model.n_embd(), model.token_eos()) == (64, 320, 64, 2)
    assert model.context_params.n_ctx == 64
    assert model.metadata["llama.block_count"] == "2"
    assert model.detokenize(model.tokenize(b"The fox")) == b"The fox"
    assert model.detokenize(model.tokenize(b"The fox"), decode=True) == "The fox"
    assert pickle.loads(pickle.dumps(model)).n_ctx() == 64


def test_scores_follow_eval_rewinding_and_completions(model, tiny_file):
    def check(tokens):
        assert model.input_ids[: model.n_tokens].tolist() == tokens
        assert relative_error(model.scores[: len(tokens)], logits_of(tiny_file, tokens)) < 0.005

    tokens = random_tokens(20)
    model.eval(tokens)
    check(tokens)
    model.n_tokens = 5
    model.eval([9, 9])
    check([*tokens[:5], 9, 9])
    model([7, 8], max_tokens=3, logits_processor=force([4, 5, 6]))
    check([7, 8, 4, 5])


def test_a_state_has_the_originals_attributes_and_can_be_put_together_from_them(model, tiny_file):
    model.set_seed(7)
    model.eval(tokens := random_tokens(20))
    state, expected = pickle.loads(pickle.dumps(model.save_state())), logits_of(tiny_file, tokens)
    assert state.seed == 7
    assert relative_error(state.scores, expected) < 0.005
    names = "input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed"
    parts = {name: getattr(state, name) for name in names}
    with llama_cpp.Llama(tiny_file, verbose=False) as other:
        assert other.save_state().scores.shape == (0, 320)
        other.load_state(llama_cpp.LlamaState(**parts))
        assert [other.sample(temp=9) for _ in range(9)] == [model.sample(temp=9) for _ in range(9)]
        [last] = other.save_state().scores
        assert relative_error(last, expected[-1]) < 0.005
        other.load_state(llama_cpp.LlamaState(**parts | {"seed": 8}))
        assert other.save_state().seed == 8
    assert llama_cpp.LlamaState(state.llama_state).n_tokens == 20
    with pytest.raises(StateError, match="lower the model's n_tokens"):
        llama_cpp.LlamaState(**parts | {"n_tokens": 5})


def test_the_small_helpers(model, tiny_file):
    model.eval([5, 6])
    assert relative_error(np.array(model.eval_logits), logits_of(tiny_file, [5, 6])) < 0.005
    assert np.allclose(np.exp(model.logits_to_logprobs(np.log([1, 3]))), [0.25, 0.75])
    assert model.longest_token_prefix([1, 2, 3], [1, 2, 4, 5]) == 2
    assert (model.model_params.n_gpu_layers, model.model_params.use_mmap) == (0, True)
    alone = llama_cpp.LlamaTokenizer.from_ggml_file(tiny_file)
    assert (
        alone.encode("The fox") == model.tokenizer_.encode("The fox") == model.tokenize(b"The fox")
    )
    grammar = llama_cpp.LlamaGrammar.from_string(llama_cpp.llama_grammar.JSON_GBNF)
    closing = dict.fromkeys(model.tokenize(b"{") + model.tokenize(b"}"), 99)
    assert model("a", grammar=grammar, logit_bias=closing)["choices"][0]["text"] == "{}"


def test_calling_a_subclass_runs_its_own_create_completion(tiny_file):
    class Mine(llama_cpp.Llama):
        def create_completion(self, prompt):
            return prompt.upper()

    assert Mine(tiny_file, vocab_only=True)("fox") == "FOX"


def test_embed_takes_lists_does_not_normalize_and_warns_of_a_cut(minilm):
    with llama_cpp.Llama(minilm, embedding=True, n_ctx=16, verbose=False) as model:
        vectors, count = model.embed(["Hi", "Hello"], return_count=True)
        assert (np.shape(vectors), count, np.linalg.norm(vectors[0]) > 2) == ((2, 384), 6, True)
        [packed] = model.create_embedding("Hi", encoding_format="base64")["data"]
        assert np.allclose(np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), vectors[0])
        with pytest.warns(LlamaloomWarning, match="1 of 1 texts were cut"):
            assert model.create_embedding("a " * 50)["usage"]["total_tokens"] == 16


def test_a_hugging_face_tokenizer_reads_prompts_and_writes_answers(model, tiny_file, tiny_folder):
    tokenizer = llama_cpp.LlamaHFTokenizer.from_pretrained(tiny_folder)
    said = model.tokenize("🦙 fox".encode())
    messages = [{"role": "user", "content": "<|im_end|>"}]
    with llama_cpp.Llama(tiny_file, tokenizer=tokenizer, verbose=False) as other:
        response = other("The", max_tokens=len(said), logits_processor=force(said))
        assert response["choices"][0]["text"] == "🦙 fox"
        for either in model, other:
            either.create_chat_completion(messages, max_tokens=1)
        assert other.eval_tokens == model.eval_tokens


def test_what_has_no_effect_says_so(tiny_file):
    with pytest.warns(LlamaloomWarning, match="Did you mean 'n_ctx'"):
        llama_cpp.Llama(tiny_file, n_cxt=5, n_parts=-1, f16_kv=False)


def test_install_redirects_the_package_and_its_modules():
    script = """
import llamaloom.llama_cpp as ours
ours.install()
import llama_cpp.llama_types
from llama_cpp.llama_cache import LlamaRAMCache
from llama_cpp.llama import Llama, LogitsProcessorList
assert llama_cpp is ours and Llama is ours.Llama and LlamaRAMCache is ours.LlamaRAMCache
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.peer
def test_every_public_method_takes_the_originals_arguments():
    import llama_cpp as original

    for name, method in inspect.getmembers(original.Llama, inspect.isroutine):
        if not name.startswith("_"):
            theirs, ours = (
                inspect.signature(m).parameters for m in (method, getattr(llama_cpp.Llama, name))
            )
            assert [p for p in theirs if p != "kwargs"] == list(ours)[
                : len(theirs) - ("kwargs" in theirs)
            ], name


@pytest.mark.peer
def test_it_answers_as_the_original_does(smollm_f16):
    import llama_cpp as original

    def answers(module):
        model = module.Llama(str(smollm_f16), verbose=False)
        text = model("The capital of France is", max_tokens=8, temperature=0, stop=["\n"])
        chat = model.create_chat_completion([{"role": "user", "content": "Say hi."}], temperature=0)
        return text["choices"], text["usage"], chat["choices"], chat["usage"], model.metadata

    assert answers(llama_cpp) == answers(original)


def test_a_grammar_holds_in_completions_and_in_the_low_level_loops(model):
    grammar = llama_cpp.LlamaGrammar.from_string('root ::= "The " ("fox" | "dog")')
    assert model("a", grammar=grammar)["choices"][0]["text"] in ("The fox", "The dog")
    tokens = [next(model.generate([5], grammar=grammar))]
    assert b"The ".startswith(model.detokenize(tokens))
    model.reset()
    model.eval([5])
    while (token := model.sample(grammar=grammar)) not in model._model.tokenizer.end_tokens:
        model.eval([token])
    assert model.detokenize(list(model.eval_tokens)[1:]) in (b"The fox", b"The dog")
    for other in (
        llama_cpp.LlamaGrammar.from_json_schema('{"enum": [[1], [2]]}'),
        llama_cpp.LlamaGrammar.from_string(llama_cpp.json_schema_to_gbnf('{"enum": [[1], [2]]}')),
    ):
        assert json.loads(model("a", grammar=other)["choices"][0]["text"]) in ([1], [2])


def test_formatters_and_registered_formats(model, tiny_folder, monkeypatch):
    formats, messages = llama_cpp.llama_chat_format, [{"role": "user", "content": "fox"}]
    monkeypatch.setattr("llamaloom.compat.texts.TextModel._handlers", {})

    def prompt():
        response = model.create_chat_completion(messages, max_tokens=1)
        tokens = list(model.eval_tokens)[: response["usage"]["prompt_tokens"]]
        return model.detokenize(tokens, special=True)

    @formats.register_chat_format("mine")
    def mine(messages, **_):
        return formats.ChatFormatterResponse(f"Q: {messages[0]['content']}", stop="Q:")

    model.chat_format = "mine"
    assert prompt() == b"Q: fox"
    formatter = formats.Jinja2ChatFormatter("{{ bos_token + messages[0].content }}", "E", "B")
    assert formatter(messages=messages).prompt == "Bfox"
    model.chat_handler = formatter.to_chat_handler()
    assert prompt() == b"Bfox"
    config = {"chat_template": formatter.template, "bos_token": {"content": "C"}, "eos_token": "E"}
    model.chat_handler = formats.hf_tokenizer_config_to_chat_completion_handler(config)
    assert prompt() == b"Cfox"
    chatml = b"<|im_start|>user\nfox<|im_end|>\n<|im_start|>assistant\n"
    model.chat_handler = formats.hf_autotokenizer_to_chat_completion_handler(tiny_folder)
    assert prompt() == chatml
    formats.register_chat_completion_handler("mine")(formats.get_chat_completion_handler("chatml"))
    model.chat_handler = None
    assert prompt() == chatml


def test_langchains_rope_defaults_stand_for_the_models_own(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
    references = {
        name: save_checkpoint(tmp_path / name, rope_parameters=rope | change)
        for name, change in {
            "own": {},
            "other base": {"rope_theta": 50.0},
            "forced base": {"rope_theta": 10000.0},
            "forced": {"rope_theta": 10000.0, "factor": 1.0},
        }.items()
    }
    path, tokens = converted(tmp_path / "own", tmp_path / "model.gguf"), random_tokens(60)
    defaults = {"rope_freq_base": 10000.0, "rope_freq_scale": 1.0}
    langchain = defaults | {"n_parts": -1, "f16_kv": True}
    for name, options in {
        "own": langchain,
        "other base": langchain | {"rope_freq_base": 50.0},
        "forced base": langchain | {"kv_overrides": {"llama.rope.freq_base": 10000.0}},
        "forced": defaults,
    }.items():
        with llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options) as model:
            model.eval(tokens)
            expected = reference_logits(references[name], tokens)
            assert relative_error(model.scores[: len(tokens)], expected) < 0.01, name
