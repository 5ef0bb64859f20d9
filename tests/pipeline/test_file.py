"""Mistakes in the file, its schema, and the other commands that read it."""

import json
import os

import jsonschema
import pytest
import tomli

from llamaloom import Engine
from llamaloom.cli import main
from llamaloom.errors import InputError
from tests.cli import llamaloom
from tests.models import rewritten
from tests.pipeline import write_pipeline
from tests.pipeline.test_steps import EXAMPLES

FILE = """
[models.chat]
source = "nobody/nothing"

[[steps]]
name = "mood"
uses = "chat"
model = "chat"
prompt = "Is it good? {{ text }}"
choices = ["yes", "no"]
sampling = { temperature = 0 }
"""
CHOICES, SOURCE = 'choices = ["yes", "no"]', 'source = "nobody/nothing"'
MISTAKES = [
    ("prompt", "promt", "steps[0] (mood): promt is not a key. Did you mean 'prompt'?"),
    ("[[steps]]", "[[step]]", "step is not a key. Did you mean 'steps'?"),
    ("[[steps]]", "[steps]", "[[steps]]"),
    ("[models.chat]", "[models]", "needs a name"),
    ("source", "Source", "models.chat.Source is not a key. Did you mean 'source'?"),
    ('uses = "chat"', 'uses = "clasify"', "Did you mean 'classify'?"),
    ('uses = "chat"', 'use = "chat"', "uses is missing. Is it use?"),
    ('uses = "chat"', 'uses = "classify"', "sampling has no effect on a classify step"),
    ("temperature", "temprature", "Did you mean 'temperature'?"),
    ("temperature = 0", "top_p = 7", "top_p is 7"),
    (SOURCE, SOURCE + "\nsplit_mode = 'layers'", "Did you mean 'layer'?"),
    (CHOICES, "choices = []", "choices is []"),
    ("[[steps]]", "[input]\nformat = 'cvs'\n[[steps]]", "input.format is 'cvs'"),
]
BEYOND_A_SCHEMA = [
    ('model = "chat"', 'model = "cht"', "model is 'cht'. Did you mean 'chat'?"),
    ("{{ text }}", "{{ text }", "prompt is"),
    ("{{ text }}", "{{ mood }}", "column of this step or a later one"),
    ("temperature = 0", "samplers = ['topk']", "Did you mean 'top_k'?"),
    (CHOICES + "\nsampling = { temperature = 0 }", "sampling.regex = '('", "regular expression"),
    (SOURCE, "source = 'absent.gguf'", "does not exist"),
    (SOURCE, SOURCE + "\nbackends = ['cpuu']", "Did you mean 'cpu'?"),
    (SOURCE, SOURCE + "\ntokenizer = 'gpt3'", "Did you mean 'gpt2'?"),
    (SOURCE, SOURCE + "\nlora = 'absent.gguf'", "absent.gguf"),
    ("[models", "plugins = ['llamaloom-samplers>=99']\n[models", "0.1.0 is installed"),
    ("[models", "plugins = ['llamaloom-sampler']\n[models", "Did you mean 'llamaloom-samplers'?"),
]


@pytest.fixture
def check(tmp_path, capsys):
    def checked(text, *flags):
        status = main(["pipeline", str(write_pipeline(tmp_path, text)), "--check", *flags])
        return status, capsys.readouterr().err

    return checked


@pytest.fixture(scope="module")
def schema():
    found = json.loads(llamaloom("pipeline", "--schema").stdout)
    jsonschema.Draft7Validator.check_schema(found)
    return jsonschema.Draft7Validator(found)


@pytest.mark.parametrize(("right", "wrong", "said"), MISTAKES + BEYOND_A_SCHEMA)
def test_a_mistake_is_named(check, schema, right, wrong, said):
    status, errors = check(text := FILE.replace(right, wrong))
    assert status == 1 and said in errors
    assert schema.is_valid(tomli.loads(text)) == ((right, wrong, said) in BEYOND_A_SCHEMA)


def test_the_input_and_the_models_header_are_checked_too(check, tiny_file, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,texts\n1,a\n")
    assert "reads 'text', which" in check(FILE, "--input", str(source))[1]
    source.write_text("mood,text\n1,a\n")
    assert "has a 'mood' already" in check(FILE, "--input", str(source))[1]
    base = rewritten(tiny_file, tmp_path / "base.gguf", keys={"tokenizer.chat_template": None})
    assert "has no chat template" in check(FILE.replace("nobody/nothing", base.name))[1]
    ranks = "[models.m]\nsource='base.gguf'\n[[steps]]\nname='a'\nuses='rerank'\n"
    assert "cannot rank" in check(ranks + "query='a'\ndocument='b'")[1]


def test_the_starting_file_and_the_examples_are_valid(check, schema, tmp_path):
    start = tmp_path / "start.toml"
    assert main(["pipeline", "--init", str(start)]) == 0
    assert main(["pipeline", "--init", str(start)]) == 1
    head, mark, tail = start.read_text().partition("# [[steps]]")
    uncommented = head + (mark + tail).replace("# ", "")
    for text in FILE, uncommented, *(path.read_text() for path in EXAMPLES.glob("*.toml")):
        assert check(text)[0] == 0
        schema.validate(tomli.loads(text))


@pytest.fixture
def config(tiny_file, tmp_path):
    (tmp_path / "tiny.gguf").symlink_to(tiny_file)
    text = """
        [models.first]
        source = "tiny.gguf"
        n_ctx = 128
        backends = ["cpu"]
        tokenizer = "gpt2"
        sampling = { choices = ["file"], samplers = ["top_k", "temperature"] }
        [models.second]
        source = "tiny.gguf"
        chat_template = "{{ messages[0].content }}"
    """
    return write_pipeline(tmp_path, text)


def test_an_engine_from_the_file(config, monkeypatch):
    with Engine.from_config(config) as engine:
        assert (engine.context, engine.chat("a").text) == (128, "file")
        assert engine.generate("a", regex="call").text == "call"
    with Engine.from_config(config, "second", sampling={"max_tokens": 2}) as engine:
        assert engine.tokenize([{"role": "user", "content": "a"}]) == engine.tokenize("a")
        assert len(engine.generate("a", ignore_eos=True).tokens) == 2
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "64")
    with Engine.from_config(config) as variable, Engine.from_config(config, n_ctx=32) as keyword:
        assert (variable.context, keyword.context) == (64, 32)
    for arguments, options, said in (["frist"], {}, "'first'"), ([], {"n_cx": 1}, "'n_ctx'"):
        with pytest.raises(InputError, match=f"Did you mean {said}"):
            Engine.from_config(config, *arguments, **options)


def test_run_takes_flags_over_variables_over_the_file(config):
    done = llamaloom("run", "--config", config, "-p", "a")
    assert done.stdout == "file\n" and "context 128" in done.stderr
    env = os.environ | {"LLAMA_ARG_CTX_SIZE": "64", "LLAMA_ARG_REGEX": "set", "LLAMA_ARG_PORT": "1"}
    done = llamaloom("run", "--config", config, "-m", "first", "-p", "a", "-c", 96, env=env)
    assert done.stdout == "set\n" and "context 96" in done.stderr
