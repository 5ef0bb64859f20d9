"""`serve` with no model, and `ps`."""

import json
import os

from llamaloom.hub.catalog import find_cached
from llamaloom.hub.pull import pull_model
from llamaloom.hub.removal import remove_model
from tests.cli import llamaloom
from tests.hub.conftest import cache, hub  # noqa: F401
from tests.server import eventually, serving


def states(server):
    return {one["id"]: one["status"]["value"] for one in server.get("/v1/models").json()["data"]}


def complete(server, model):
    return server.post("/v1/completions", model=model, prompt="Hi", max_tokens=1)


def test_the_cache_is_served_as_it_changes_and_nothing_else_is(hub, small_file):  # noqa: F811
    for name in "acme/First-Chat", "acme/Second-Chat", "acme/never-pulled":
        hub.publish(name, {"m-Q8_0.gguf": small_file.read_bytes()})
    with serving("-c", 256) as server:
        assert "llamaloom pull" in complete(server, "").json()["error"]["message"]
        pull_model("acme/First-Chat")
        hub.requests.clear()
        for name in (
            "acme/never-pulled",
            "first:F16",
            str(small_file),
            f"{hub.url}/acme/never-pulled",
        ):
            assert complete(server, name).status_code == 404
        assert states(server) == {"acme/First-Chat": "unloaded"}
        assert complete(server, "first:latest").json()["model"] == "acme/First-Chat"
        assert not hub.requests

        pull_model("acme/Second-Chat")
        assert states(server) == {"acme/First-Chat": "loaded", "acme/Second-Chat": "unloaded"}
        assert "could be any of" in complete(server, "chat").text
        [_, row] = llamaloom("ps", "--host", server.url).stdout.splitlines()
        assert row.startswith("acme/First-Chat ") and row.endswith(" min")

        remove_model(find_cached("first"))
        assert states(server) == {"acme/Second-Chat": "unloaded"}
        eventually(lambda: "unloaded acme/First-Chat" in server.log)
        assert complete(server, "first").status_code == 404
    assert "No server answers" in llamaloom("ps", "--host", server.url).stderr


def test_an_idle_model_is_unloaded_and_comes_back(small_file):
    key = {"X-API-Key": "secret"}
    with serving(small_file, "--keep-alive", 0.05, "--api-key", "secret", headers=key) as server:
        for _ in range(2):
            assert complete(server, "any").status_code == 200
            eventually(lambda: states(server) == {small_file.name: "unloaded"})
        port, env = server.url.rpartition(":")[2], os.environ | {"LLAMA_API_KEY": "secret"}
        assert json.loads(llamaloom("ps", "--port", port, "--json", env=env).stdout) == []
        assert "--api-key" in llamaloom("ps", "--port", port).stderr
