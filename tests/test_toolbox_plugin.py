"""The example with a drafter, a command, a route, a template and a converter, installed by pip."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from tokenizers import Tokenizer

from tests.cli import llamaloom
from tests.server import serving

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "toolbox-plugin"
VOCABULARY = "rwkv_vocab_v20230424.txt"
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toolbox")
    source = shutil.copytree(EXAMPLE, folder / "source")
    install = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"
    subprocess.run([*install, folder / "site", source], check=True)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "LLAMALOOM_CACHE": str(folder / "cache")}


@pytest.fixture
def world_folder(tiny_folder, tmp_path):
    """A checkpoint with RWKV's vocabulary file beside its tokenizer.json."""
    folder = shutil.copytree(tiny_folder, tmp_path / "world")
    tokens = [*(bytes([byte]) for byte in range(256)), "fox", "é "]
    lines = (f"{id} {token!r} {len(token)}\n" for id, token in enumerate(tokens, 1))
    (folder / VOCABULARY).write_text("".join(lines), encoding="utf-8")
    return folder


def test_all_of_it_is_listed(env):
    done = llamaloom("plugins", env=env)
    assert done.returncode == 0
    listed = re.findall(r"(\S+) +ok +llamaloom-toolbox", done.stdout)
    assert listed == ["rwkv-world", "predicted", "rwkv-world", "count-tokens", "/v1/translations"]


def test_its_command_runs_and_is_listed(env, tiny_folder, tiny_file, tmp_path):
    (file := tmp_path / "text").write_text("The quick brown fox")
    count = len(Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).encode(file.read_text()))
    assert llamaloom("count-tokens", "-m", tiny_file, file, env=env).stdout == f"{count} {file}\n"
    assert re.search("count-tokens +ok +llamaloom", llamaloom("plugins", env=env).stdout)


def test_its_drafter_is_chosen_from_python_toml_and_flags(env, smollm_f16, tmp_path):
    program = """if True:
        import json, pathlib, sys
        from llamaloom import Engine

        model, text, toml = sys.argv[1:]

        def answer(engine):
            with engine:
                done = engine.generate("The three primary colors", max_tokens=40, temperature=0)
            print(json.dumps([done.text, done.usage.accepted_tokens]))
            return done.text

        pathlib.Path(text).write_text(answer(Engine(model, lookup=False, n_ctx=256)))
        answer(Engine(model, lookup=False, n_ctx=256, drafters=[f"predicted={text}"]))
        answer(Engine.from_config(toml, n_ctx=256))
    """
    text, toml = tmp_path / "predicted.txt", tmp_path / "models.toml"
    table = f"source = '{smollm_f16}'\nlookup = false\ndrafters = ['predicted={text}']"
    toml.write_text(f"[models.one]\n{table}")
    command = sys.executable, "-c", program, smollm_f16, text, toml
    plain, *drafted = map(json.loads, subprocess.check_output(command, env=env).splitlines())
    assert plain[1] == 0
    assert [(text, accepted > 0) for text, accepted in drafted] == [(plain[0], True)] * 2
    run = "run", "-m", smollm_f16, "-c", 256, "-p", "fox", "--drafter"
    assert "predicted=FILE" in llamaloom(*run, "predicted", env=env).stderr


def test_its_route_is_behind_the_servers_keys_and_limits(env, small_file):
    flags = "--api-key", "secret", "--max-body", 1, "--chat-template", "rwkv-world", "-c", 256
    with serving("-m", small_file, *flags, env=env) as server:
        messages = [{"role": "user", "content": "Translate this into French: fox"}]
        prompt = server.ok("/apply-template", KEY, messages=messages)["prompt"]
        assert prompt == "User: Translate this into French: fox\n\nAssistant:"
        ours = server.ok(
            "/v1/chat/completions", KEY, messages=messages, max_tokens=8, temperature=0
        )
        theirs = server.ok("/v1/translations", KEY, text="fox", max_tokens=8)
        assert theirs == {"translation": ours["choices"][0]["message"]["content"]}

        assert server.post("/v1/translations", text="fox").status_code == 401
        assert server.post("/v1/translations", KEY, text="x" * (2 << 20)).status_code == 413
        for body, cause in ({}, "text is missing"), ({"text": "fox " * 400}, "context"):
            refused = server.post("/v1/translations", KEY, **body)
            assert refused.status_code == 400
            assert cause in refused.json()["error"]["message"]
        assert "/v1/translations" in server.get("/openapi.json", headers=KEY).json()["paths"]


def test_its_converter_reads_a_tokenizer_that_ours_cannot(env, world_folder):
    for name in "tokenizer.json", "tokenizer_config.json":
        (world_folder / name).unlink()
    tokenize = "tokenize", "-m", world_folder, "-p", "foxé a", "--ids"
    assert "has neither" in llamaloom(*tokenize).stderr
    assert json.loads(llamaloom(*tokenize, env=env).stdout) == [257, 258, ord("a") + 1]
    vocabulary = world_folder / VOCABULARY
    vocabulary.write_bytes(vocabulary.read_bytes().replace(b"'fox'", b"'foxes'"))
    assert len(json.loads(llamaloom(*tokenize, env=env).stdout)) == 5


def test_a_pin_chooses_between_converters_and_each_has_its_own_cached_file(
    env, world_folder, tmp_path
):
    env = env | {"LLAMALOOM_CACHE": str(tmp_path / "cache")}
    run = "run", "-m", world_folder, "-p", "fox", "-n", 1
    clash = llamaloom(*run, env=env).stderr
    assert "'rwkv-world' of llamaloom-toolbox and 'transformers' of llamaloom-tokenizers" in clash
    for pin in "llamaloom-toolbox", "llamaloom-tokenizers":
        assert llamaloom(*run, "--plugin", pin, env=env).returncode == 0

    def tokenizer(path):
        return gguf.GGUFReader(path).fields["tokenizer.ggml.model"].contents()

    assert sorted(map(tokenizer, tmp_path.glob("cache/models/*.gguf"))) == ["gpt2", "rwkv"]
    output = tmp_path / "converted.gguf"
    llamaloom("convert", world_folder, "-o", output, "--plugin", "llamaloom-toolbox", env=env)
    assert tokenizer(output) == "rwkv"
