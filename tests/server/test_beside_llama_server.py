"""Our responses have the keys, and the types, of llama-server's to the same requests."""

import argparse
import os
import re
import shutil
import socket
import subprocess

import httpx2
import pytest

from llamaloom.cli import serve
from tests.server import Server, eventually, serving
from tests.server.test_openai import FRANCE, Weather

pytestmark = pytest.mark.llama_server

FLAGS = ["-c", "2048", "-np", "2", "--metrics", "--embeddings", "--pooling", "mean"]
TEXT = {"prompt": "One, two, three,", "temperature": 0, "max_tokens": 4}
CHAT = {"messages": FRANCE, "temperature": 0, "max_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = [
    ("/completion", TEXT | {"n_probs": 2}),
    ("/completion", TEXT | {"n_probs": 2, "post_sampling_probs": True}),
    ("/completion", TEXT | {"stream": True, "return_progress": True, "timings_per_token": True}),
    ("/completion", TEXT | {"prompt": ["a", "b"]}),
    ("/completion", TEXT | {"prompt": "word " * 3000}),
    ("/v1/completions", TEXT | {"logprobs": 2}),
    ("/v1/completions", TEXT | STREAM),
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", CHAT | STREAM),
    (
        "/v1/chat/completions",
        CHAT | {"response_format": {"type": "json_object", "schema": Weather.model_json_schema()}},
    ),
    ("/v1/responses", {"input": "Hi", "temperature": 0}),
    ("/v1/responses", {"input": "Hi", "temperature": 0, "stream": True}),
    ("/v1/messages", CHAT),
    ("/v1/messages", CHAT | {"stream": True}),
    ("/v1/messages/count_tokens", CHAT),
    ("/v1/embeddings", {"input": ["a", "b"]}),
    ("/embedding", {"content": "a"}),
    ("/tokenize", {"content": "Hi", "with_pieces": True}),
    ("/detokenize", {"tokens": [50, 60]}),
    ("/apply-template", {"messages": FRANCE}),
    *((path, None) for path in ("/health", "/props", "/v1/models", "/slots", "/lora-adapters")),
    ("/slots/0?action=save", {"filename": "a"}),
    ("/slots/0?action=restore", {"filename": "a"}),
    ("/slots/1?action=erase", {}),
]
ABSENT = {
    # Of llama.cpp's own workings.
    *("backend_sampling", "chat_format", "generation_prompt", "grammar_lazy", "n_discard"),
    *("reasoning_in_content", "speculative.types", "cors_proxy_enabled"),
    *("supports_object_arguments", "supports_preserve_reasoning", "vocab_type"),
    # Of Ollama's list of models. llama-server leaves them empty.
    *("description", "families", "parameter_size", "parent_model", "quantization_level"),
    *("digest", "modified_at", "parameters", "tags", "/models/*/size"),
    "/*/next_token/*/has_new_line",
}
"""Keys, or whole paths, that we do not have."""


def llama_server():
    program = os.environ.get("LLAMALOOM_LLAMA_SERVER") or shutil.which("llama-server")
    assert program, "Put llama-server on PATH, or name it in LLAMALOOM_LLAMA_SERVER."
    return program


@pytest.fixture(scope="module")
def servers(smollm_f16, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def flags():
        return ["-m", smollm_f16, *FLAGS, "--slot-save-path", tmp_path_factory.mktemp("slots")]

    command = [llama_server(), *flags(), "--host", "127.0.0.1", "--port", str(port)]
    theirs = Server(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx2.Client(base_url=url, timeout=120, trust_env=False) as theirs.http:
            eventually(lambda: "listening on" in theirs.log and theirs.get("/health").is_success)
            with serving(*flags()) as ours:
                yield ours, theirs
    finally:
        theirs.process.kill()


def shape(value, path=""):
    """The path and the kind of everything in it that is not null."""
    if isinstance(value, dict):
        return {one for key, item in value.items() for one in shape(item, f"{path}/{key}")}
    if isinstance(value, list):
        return {one for item in value for one in shape(item, path + "/*")}
    return (
        set()
        if value is None
        else {(path, "number" if type(value) in (int, float) else type(value).__name__)}
    )


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_a_response_has_all_that_llama_servers_has(servers, path, body):
    def ask(server):
        if body and body.get("stream"):
            return 200, server.events(path, **{k: v for k, v in body.items() if k != "stream"})
        response = server.get(path) if body is None else server.post(path, **body)
        return response.status_code, response.json()

    (status, ours), (expected, theirs) = map(ask, servers)
    missing = [
        one
        for one in sorted(shape(theirs) - shape(ours))
        if not ABSENT & {one[0], *one[0].split("/")}
    ]
    assert status == expected and not missing, str(missing)


def test_the_texts_and_the_names_of_metrics_are_the_same(servers):
    def facts(server):
        return (
            server.ok("/completion", **TEXT)["content"],
            server.ok("/v1/chat/completions", **CHAT)["choices"][0]["message"]["content"],
            server.ok("/apply-template", messages=FRANCE),
        )

    def metrics(server):
        return {
            line.split()[0] for line in server.get("/metrics").text.splitlines() if line[0] != "#"
        }

    ours, theirs = servers
    assert facts(ours) == facts(theirs)
    assert metrics(theirs) - metrics(ours) <= {"llamacpp:spec_decode_num_drafts_total"}


def test_every_flag_of_llama_server_is_known():
    """It works, has no effect, or is refused with a reason."""
    text = subprocess.run([llama_server(), "--help"], capture_output=True, text=True).stdout
    lines = re.findall(r"^(?:--?[a-zA-Z][\w.-]*,? *)+", text, re.MULTILINE)
    theirs = set(re.findall(r"[\w.-]+", " ".join(lines)))
    serve.add_arguments(parser := argparse.ArgumentParser())
    assert len(theirs) > 200
    assert theirs - parser._option_string_actions.keys() == set()
