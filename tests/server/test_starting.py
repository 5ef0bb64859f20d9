"""Flags, variables, and the file of several models."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.cli import llamaloom
from tests.server import eventually, serving
from tests.server.test_running import ENDLESS, unread

SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


def test_a_script_for_llama_server_runs(small_file, tmp_path):
    flags = """--ctx-size 1024 --parallel 4 -ngl 0 --cont-batching --flash-attn --type-k q8_0
        -ctv q8_0 --jinja --metrics --no-webui --temp 0.3 -n 5 -b 256 -ub 128 --threads 1
        --threads-http 2 --defrag-thold 0.1 --api-prefix /llm --no-slots --chat-template chatml"""
    env = {"LLAMA_ARG_MODEL": str(small_file), "LLAMA_ARG_CTX_SIZE": "64", "LLAMA_ARG_TOP_K": "7"}
    env |= {"LLAMA_ARG_ALIAS": "one,two", "LLAMA_ARG_NO_MMAP": "1", "LLAMA_ARG_NOTHING": "1"}
    env["LLAMA_ARG_CHAT_TEMPLATE_FILE"] = "absent.jinja"
    with serving(*flags.split(), "--log-file", tmp_path / "log", env=env) as server:
        props = server.get("/props").json()
        settings = props["default_generation_settings"]
        assert (props["model_alias"], props["total_slots"], settings["n_ctx"]) == ("one", 4, 1024)
        assert (settings["params"]["temperature"], settings["params"]["top_k"]) == (0.3, 7)
        assert (
            server.ok("/v1/completions", **SHORT | {"max_tokens": 99})["usage"]["completion_tokens"]
            == 5
        )
        assert server.get("/").status_code == server.get("/slots").status_code == 404
        outside = server.url.removesuffix("/llm")
        assert [server.get(outside + path).status_code for path in ("/health", "/props")] == [
            200,
            404,
        ]
        assert "--defrag-thold has no effect" in server.log and "LLAMA_ARG_NOTHING" in server.log
    assert "POST /v1/completions 200" in (tmp_path / "log").read_text()


def test_it_listens_on_a_unix_socket(tiny_file, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("unix") / "s.sock")
    with serving(
        "-m", tiny_file, "--host", path, transport=httpx2.HTTPTransport(uds=path)
    ) as server:
        assert server.ok("/v1/completions", **SHORT)["choices"]
    assert not os.path.exists(path)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--alias one", "Give that model too"),
        ("-m absent.gguf", "absent.gguf"),
        ("-m MODEL --port TAKEN", "already in use"),
        ("-m MODEL --api-key=", "key is empty"),
        ("-m MODEL --ssl-cert-file MODEL", "TLS"),
        ("-m MODEL --slot-save-path absent", "not a folder"),
        ("-m MODEL --top-p 7", "top_p"),
        ("-m MODEL --chat-template {%", "template"),
        ("-m MODEL --path www", "--path is not supported. Serve your files from a proxy"),
        ("--models-dir absent", "absent cannot be read"),
    ],
)
def test_a_server_that_cannot_start_says_why(tiny_file, flags, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        known = {"MODEL": tiny_file, "TAKEN": taken.getsockname()[1]}
        done = llamaloom("serve", "--port", 0, *(known.get(flag, flag) for flag in flags.split()))
    assert done.returncode == 1 and said in done.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[models.a\n\n[b]", "line 1"),
        ("version = 2", "format version 2"),
        (
            "[models.a]\nsource = 'MODEL'\nn_ctxx = 1",
            "models.a.n_ctxx is not a key. Did you mean 'n_ctx'",
        ),
        ("[models.a]\nsource = 'MODEL'\nsampling.top_p = 7", "models.a: Invalid option: top_p"),
        ("[models.a]\nsource = 'absent.gguf'", "does not exist"),
        ("[server]\nport = 'x'\ntimeout = 0\n[models.a]\nsource = 'MODEL'", "timeout"),
    ],
)
def test_a_mistake_in_the_file_is_named(tiny_file, tmp_path, text, said):
    (path := tmp_path / "models.toml").write_text(text.replace("MODEL", str(tiny_file)))
    done = llamaloom("serve", "--config", path, "--port", 0)
    assert done.returncode == 1 and said in done.stderr


def test_models_are_loaded_on_demand_and_swapped_within_the_budget(small_file, tiny_file, tmp_path):
    (tmp_path / "small.gguf").symlink_to(small_file)
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    (path := tmp_path / "models.toml").write_text(
        text := """version = 1
        [server]
        models_memory = 60
        [models.a]
        source = "small.gguf"
        n_ctx = 16384
        sampling = { temperature = 0.25 }
        [models.b]
        source = "small.gguf"
        n_ctx = 16384
        alias = ["bee"]
        [models.huge]
        source = "small.gguf"
        n_ctx = 131072
        [models.broken]
        source = "broken.gguf"
        """
    )
    with serving("--config", path) as server:

        def loaded():
            models = server.get("/v1/models").json()["data"]
            return [one["id"] for one in models if one["status"]["value"] == "loaded"]

        def answered_by(name):
            return server.ok("/v1/completions", model=name, **SHORT)["model"]

        assert loaded() == []
        assert (answered_by(None), loaded()) == ("a", ["a"])
        assert (answered_by("bee"), loaded()) == ("b", ["b"])
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(answered_by, "abab" * 3)) == list("abab" * 3)
        for name, status, said in (
            ("huge", 503, "budget"),
            ("broken", 503, "broken"),
            ("be", 404, "bee"),
        ):
            response = server.post("/v1/completions", model=name, **SHORT)
            assert response.status_code == status and said in response.text
        assert server.get("/health").is_success

        settings = server.get("/props?model=a").json()["default_generation_settings"]
        assert settings["params"]["temperature"] == 0.25
        path.write_text("[models")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "stay as they are" in server.log)
        path.write_text(f"{text}\n[models.new]\nsource = '{tiny_file}'")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.get("/v1/models/new").is_success)
        assert (answered_by("new"), loaded()) == ("new", ["a", "new"])
        assert server.post("/models/unload").status_code == 400
        assert server.ok("/models/unload", model="new") and loaded() == ["a"]
        with ThreadPoolExecutor() as pool, unread(server, **ENDLESS, model="a"):
            eventually(lambda: server.metric("llamacpp:requests_processing"))
            unloading = pool.submit(server.ok, "/models/unload", model="a")
            assert answered_by("new") == "new" and not unloading.done()
        assert unloading.result() and loaded() == ["new"]


def test_a_folder_of_models_is_served_by_their_names(tiny_file, small_file, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "tiny.gguf").symlink_to(tiny_file)
    (tmp_path / "own" / "weights-f16.gguf").symlink_to(small_file)
    (tmp_path / "mmproj-other.gguf").write_bytes(b"")
    env = {"LLAMA_ARG_MODEL": "absent.gguf", "LLAMA_ARG_GRAMMAR": 'root ::= "b"'}
    with serving("--models-dir", tmp_path, "--regex", "a", "--rope-scale", 2, env=env) as server:
        assert [one["id"] for one in server.get("/models").json()["data"]] == ["own", "tiny"]
        assert server.get("/props?model=own").json()["model_path"].endswith("weights-f16.gguf")
        answer = server.ok("/completion", model="tiny", prompt="a")
        assert (answer["model"], answer["content"]) == ("tiny", "a")
