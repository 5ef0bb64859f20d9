"""Options mean the same at every entry point, since all read them through `InputProcessor`."""

import pytest

from llamaloom import Engine, Llama
from llamaloom.errors import InputError, LlamaloomWarning

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_max_completion_tokens_limits_the_engine_and_llama_alike(tiny_file):
    with Engine(tiny_file) as engine, Llama(tiny_file, verbose=False) as llama:
        expected = engine.generate("The fox", max_tokens=5, **GREEDY)
        assert engine.generate("The fox", max_completion_tokens=5, **GREEDY).text == expected.text
        response = llama("The fox", max_tokens=None, max_completion_tokens=5, **GREEDY)
        assert response["choices"][0]["text"] == expected.text
        assert response["usage"]["completion_tokens"] == 5
        with pytest.warns(LlamaloomWarning, match="max_tokens has no effect"):
            both = engine.generate("The fox", max_tokens=2, max_completion_tokens=5, **GREEDY)
        assert both.tokens == expected.tokens


def test_a_calls_options_replace_the_defaults_that_they_exclude(tiny_file, tmp_path):
    table = f"[models.m]\nsource = '{tiny_file}'\nsampling = {{max_tokens = 3, regex = 'a+'}}"
    (file := tmp_path / "models.toml").write_text(table)
    with Engine.from_config(file) as engine:
        assert set(engine.generate("x").text) == {"a"}
        options = {"response_format": {"type": "json_object", "schema": {"const": 12345}}}
        assert engine.generate("x", max_completion_tokens=20, **options).text == "12345"
        with pytest.raises(InputError, match="tools is an option of a chat"):
            engine.generate("x", tools=[])
