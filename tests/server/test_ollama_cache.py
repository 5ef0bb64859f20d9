"""Ollama's routes on a server of the whole cache: pulling, `keep_alive` and deleting."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from tests.server import eventually, serving
from tests.standin_hub import StandInHub

NAME = "owner/tiny-GGUF"


@pytest.fixture(scope="module")
def env(small_file, tmp_path_factory):
    hub, folder = StandInHub(), tmp_path_factory.mktemp("ollama")
    for name in NAME, "owner/other-GGUF":
        hub.publish(name, {"tiny-F16.gguf": small_file.read_bytes()})
    yield {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(folder / "home"),
        "HF_HUB_CACHE": str(folder / "hub"),
        "LLAMALOOM_CACHE": str(folder / "cache"),
    }
    hub.close()


@pytest.fixture(scope="module")
def server(env):
    with serving("--allow-pull", "--allow-delete", "-c", 256, env=env) as server:
        yield server


def names(server, route):
    return [one["model"] for one in server.get(f"/api/{route}").json()["models"]]


def delete(server, name):
    return server.http.request("DELETE", "/api/delete", json={"model": name})


def test_a_model_is_pulled_run_and_deleted(server, env, small_file):
    name = "owner/other-GGUF"
    response = server.post("/api/pull", model=f"hf.co/{name}:latest")
    *_, downloaded, last = map(json.loads, response.text.splitlines())
    assert last == {"status": "success"}
    assert downloaded["completed"] == downloaded["total"] == small_file.stat().st_size
    [listed] = [one for one in names(server, "tags") if one.startswith(name)]
    assert server.ok("/v1/completions", model=listed, prompt="a", max_tokens=1)["choices"]
    assert listed in names(server, "ps")
    assert delete(server, "oth").status_code == 404
    assert delete(server, listed).status_code == 200
    assert listed not in names(server, "tags") + names(server, "ps")
    assert not list(Path(env["HF_HUB_CACHE"]).glob("*other*/blobs/*"))
    assert "no model" in server.post("/api/show", model=listed).json()["error"]


def test_a_path_is_neither_pulled_nor_deleted(server, small_file):
    assert server.post("/api/pull", model=str(small_file), stream=False).status_code == 404
    assert "error" in json.loads(server.post("/api/pull", model="llama3").text.splitlines()[-1])
    assert delete(server, str(small_file)).status_code == 404 and small_file.exists()


def test_keep_alive_sets_when_a_model_is_unloaded(server):
    server.ok("/api/pull", model=NAME, stream=False)
    assert server.ok("/api/show", model=NAME)["capabilities"] == ["completion"]
    assert names(server, "ps") == []

    def seconds_left(keep_alive):
        loaded = server.ok("/api/generate", model=NAME, keep_alive=keep_alive)
        [running] = server.get("/api/ps").json()["models"]
        start, end = map(datetime.fromisoformat, (loaded["created_at"], running["expires_at"]))
        return (end - start).total_seconds()

    assert 5000 < seconds_left("1h30m") < 5800
    assert seconds_left(-1) > 1e9
    assert server.ok("/api/chat", model=NAME, keep_alive=0)["done_reason"] == "unload"
    assert names(server, "ps") == []
    assert server.ok("/api/embed", model=NAME, input="a", keep_alive="0s")["embeddings"]
    eventually(lambda: names(server, "ps") == [])


def test_the_disk_is_not_changed_without_the_flags(server, env):
    server.ok("/api/pull", model=NAME, stream=False)
    with serving(env=env) as plain:
        assert plain.post("/api/pull", model="owner/other-GGUF").status_code == 403
        assert "--allow-delete" in delete(plain, NAME).json()["error"]
        assert len(names(plain, "tags")) == 1
