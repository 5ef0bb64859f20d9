"""The counterpart of `python -m llama_cpp.server`."""

import json
import sys

import pytest

from llamaloom import llama_cpp
from llamaloom.chat.template import TemplateRenderer
from llamaloom.errors import InputError, LlamaloomWarning
from llamaloom.llama_cpp.server._settings import read_settings
from llamaloom.llama_cpp.server._translation import model_specs, server_options
from tests.server import serving

COMMAND = [sys.executable, "-m", "llamaloom.llama_cpp.server"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").touch()
    return tmp_path


def translated(flags, **environment):
    server, models = read_settings(flags.split(), environment)
    return server_options(server), *model_specs(models)


def test_it_serves_a_config_files_models_one_at_a_time(tiny_file, folder):
    models = [
        {"model": str(tiny_file), "model_alias": name, "n_ctx": 64, "chat_format": "chatml"}
        for name in ("one", "two")
    ]
    (folder / "c.json").write_text(json.dumps({"models": models}))
    key = {"Authorization": "Bearer a,b"}
    env = {"CONFIG_FILE": "c.json", "API_KEY": "a,b", "N_THREADS": "1"}
    text = "The fox<|im_end|>"
    with llama_cpp.Llama(tiny_file, vocab_only=True) as model:
        tokens = model.tokenize(text, special=True)
    with serving(command=COMMAND, verb=(), env=env, headers=key) as server:
        assert server.ok("/extras/tokenize", input=text) == {"tokens": tokens}
        assert server.ok("/extras/tokenize/count", input=text) == {"count": len(tokens)}
        assert server.ok("/extras/detokenize", tokens=tokens) == {"text": "The fox"}
        assert server.post("/extras/detokenize", tokens=[320]).status_code == 400
        half = {"Authorization": "Bearer a"}
        assert server.post("/extras/tokenize", half, input="a").status_code == 401
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        assert server.ok("/v1/chat/completions", model="two", **chat)["model"] == "two"
    assert "unloaded one" in server.log and "context 64" in server.log


def test_the_defaults_are_the_originals_but_for_the_open_doors():
    server, spec = translated("--model a.gguf")
    assert (server.host, server.port, spec.name) == ("127.0.0.1", 8000, "a.gguf")
    assert (spec.load.n_ctx, spec.sampling["repeat_penalty"]) == (2048, 1.1)
    assert not (server.allowed_origin or server.media_host or spec.load.cache_dir)


def test_flags_become_options():
    server, spec = translated(
        """--model a.gguf --model_alias a,b --type_k 8 --use_mmap False --flash_attn on --numa true
        --kv_overrides a=int:1 b=bool:TRUE c=str:x:y --tensor_split 1 3 --rope_scaling_type 2
        --cache 1 --cache_size 3145728 --draft_model prompt-lookup-decoding --seed 7
        --chat_template_kwargs {"x":1} --disable_ping_events yes --allowed_origin *"""
    )
    expected = {"cache_type_k": "q8_0", "use_mmap": False, "flash_attn": True, "cache_ram": 3}
    expected |= {"kv_overrides": {"a": 1, "b": True, "c": "x:y"}, "numa": "distribute"}
    expected |= {"rope_scaling": "yarn", "lookup": True, "draft_max": 10}
    assert spec.load.model_dump(include={*expected}) == expected
    assert list(spec.load.tensor_split) == [1, 3]
    assert (spec.names, spec.sampling["seed"]) == (("a,b",), 7)
    assert spec.chatting["chat_template_kwargs"] == {"x": 1}
    assert (server.sse_ping_interval, server.allowed_origin) == (0, ["*"])


def test_a_flag_overrides_the_file_and_that_the_variables_but_for_the_address(folder):
    text = "port: 1\napi_key:\nmodels:\n- {model: a.gguf, n_ctx: 64, n_batch: 64}"
    (folder / "c.yaml").write_text(text)
    variables = {"HOST": "0.0.0.0", "PORT": "2", "API_KEY": "k", "N_CTX": "1", "n_ubatch": "16"}
    with pytest.warns(LlamaloomWarning, match="HOST has no effect"):
        server, spec = translated("--config_file c.yaml --host ::1 --n_batch 32", **variables)
    assert (server.host, server.port, server.api_key) == ("::1", 2, ["k"])
    assert (spec.load.n_ctx, spec.load.n_batch, spec.load.n_ubatch) == (64, 32, 16)


@pytest.mark.parametrize(
    "setting",
    [
        *("interrupt_requests true", "root_path /a", "mul_mat_q 0", "lora_base b", "cache false"),
        *("cache_type disk", "draft_model_num_pred_tokens 2", "hf_tokenizer_config_path a"),
        *("hf_pretrained_model_name_or_path a", "embedding false", "logits_all false"),
        "chat_format obsidian --clip_model_path a.gguf",
    ],
)
def test_a_setting_without_effect_is_reported(setting):
    with pytest.warns(LlamaloomWarning, match=f"{setting.split()[0]} has no effect"):
        translated(f"--model a.gguf --{setting}")


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ('{"models": []}', "list of models"),
        ('{"models": [{"model": "b.gguf"}]}', "b.gguf does not exist"),
        ('{"models": [{"model": "a.gguf"}, {"model": "a.gguf"}]}', "Two models"),
        ('{"models": [{"model": "a.gguf", "nctx": 1}]}', r"models\[0\].nctx is not a key.*n_ctx"),
        ('{"models": [{"model": "a.gguf", "n_ctx": "x"}]}', r"models\[0\].n_ctx is 'x'"),
        ('{"models": [{"model": "a.gguf", "vocab_only": true}]}', "vocab_only"),
        ('{"models": [{"model": "a.gguf", "kv_overrides": ["a=1"]}]}', "KEY=TYPE:VALUE"),
        ('{"models": [{"model": "a.gguf", "chat_format": "mtmd"}]}', "needs clip_model_path"),
        ('{"models": [{"model": "a.gguf"}], "apikey": "k"}', "apikey is not a key"),
        ('{"models": [{"model": "a.gguf"}], "api_key": 123}', "in quotes"),
        ('{"models": [],}', "not valid JSON.*line 1"),
    ],
)
def test_a_wrong_file_is_refused(folder, document, said):
    (folder / "c.json").write_text(document)
    with pytest.raises(InputError, match=said):
        translated("--config_file c.json")


def test_chat_formats_that_are_handlers_in_the_original_become_templates(folder):
    def rendered(flags, role="user"):
        renderer = TemplateRenderer(translated(f"--model a.gguf {flags}")[1].template, origin="")
        return renderer.render([{"role": role, "content": "Hi"}], add_generation_prompt=True)

    llava = "--chat_format llava-1-5 --clip_model_path a.gguf"
    assert rendered(llava).endswith("human's questions.\nUSER: Hi\nASSISTANT:")
    assert rendered(llava, "system") == "Hi\nASSISTANT:"
    config = {"chat_template": "{{ messages[0].content + eos_token }}", "eos_token": "<end>"}
    (folder / "t.json").write_text(json.dumps(config))
    flags = "--chat_format hf-tokenizer-config --hf_tokenizer_config_path t.json"
    assert rendered(flags) == "Hi<end>"
