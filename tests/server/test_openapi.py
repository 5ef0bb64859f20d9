"""No request fails the server: those of schemathesis, and real ones with a wrong part."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import CHATML
from tests.server import serving

SCALE = int(os.environ.get("LLAMALOOM_FUZZ_SCALE", "1"))
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
GRAMMAR = {"syntax": "lark", "definition": 'start: "a"+'}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", **GRAMMAR}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]}
USER = {"role": "user", "content": [{"type": "text", "text": "a"}]}
SAMPLING = {"seed": 1, "stop": ["x"], "logit_bias": [[5, 1.0], ["a", False]], "top_k": 5}
SAMPLING |= {"samplers": ["dry", "top_k"], "dry_multiplier": 1, "dry_sequence_breakers": ["a"]}
SAMPLING |= {"stream": False, "n_probs": 1, "n_predict": 2, "mirostat": 0, "n_keep": 0}
# fmt: off
REAL = {
    "/v1/chat/completions": {
        "messages": [
            USER,
            {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "name": "f", "content": "b"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"a": 1}, "reasoning_effort": "low", "top_logprobs": 1,
    },
    "/chat/completions": {
        "messages": [USER], "stream": True, "stream_options": {"include_usage": True}, "n": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            USER,
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "t"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", **USER}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"}, "stream": True,
        "thinking": {"type": "enabled", "budget_tokens": 1}, "output_config": {"effort": "low"},
    },
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "t"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "b"},
        ],
        "tools": [{"type": "function", **FUNCTION}], "tool_choice": "auto", "stream": True,
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"}, "truncation": "auto",
    },
    "/responses": {
        "input": [
            {"type": "additional_tools", "tools": [{"type": "tool_search", "execution": "client"}]},
            USER,
            {"type": "tool_search_call", "call_id": "1", "arguments": {"a": 1}},
            {"type": "tool_search_output", "call_id": "1", "tools": [NAMESPACE]},
            {"type": "custom_tool_call", "namespace": "n", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "b"},
        ],
        "tools": [NAMESPACE], "tool_choice": {"type": "custom", "namespace": "n", "name": "c"},
        "previous_response_id": None, "store": True, "stream": True,
    },
    "/chat/completions/input_tokens": {
        "messages": [
            USER,
            {"role": "assistant", "reasoning": "r", "reasoning_details": [{"text": "r"}],
             "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "c", "input": "a"}}]},
        ],
        "tools": [{"type": "custom", "custom": {"name": "c", "format": {"grammar": GRAMMAR}}}],
        "tool_choice": {"type": "custom", "custom": {"name": "c"}},
        "reasoning": {"effort": "low", "enabled": True, "max_tokens": 1},
    },
    "/v1/messages/count_tokens": {
        "messages": [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [
                {"type": "tool_reference", "tool_name": "f"},
                {"type": "document", "title": "t", "source": {**USER, "type": "content"}},
                {"type": "search_result", "citations": {"enabled": True}, **USER}]}]},
            {"role": "system", "output_config": {"effort": "low"}, "content": [
                {"type": "tool_addition", "tool": {"definition": {"name": "g"}}},
                {"type": "tool_removal", "tool": {"name": "f"}}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": True}],
    },
    "/v1/chat/completions/input_tokens": {
        "messages": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "n"}]}, USER],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {"role": "assistant", "thinking": "t", "tool_calls": [{"function": {"name": "f"}}]},
            {"role": "tool", "tool_name": "f", "content": "b"}, USER,
        ],
        "tools": [{"type": "function", "function": FUNCTION}], "think": "low", "keep_alive": "9m",
        "options": {"num_ctx": 9, "num_predict": 2, "num_keep": 1, "stop": ["x"]}, "logprobs": True,
    },
    "/api/generate": {"prompt": "a", "system": "s", "format": SCHEMA, "context": [], "raw": False},
    "/api/embed": {"input": ["a"], "dimensions": 2, "options": {"num_ctx": 9}},
    "/embed": {"inputs": ["a", [5, 6]], "truncate": True, "truncation_direction": "Left"},
    "/v1/completions": {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "logit_bias": {}},
    "/completion": {"prompt": [5], "json_schema": SCHEMA, "response_fields": ["a"], **SAMPLING},
    "/completions": {"prompt": {"prompt_string": "a"}, "post_sampling_probs": True, **SAMPLING},
    "/v1/embeddings": {"input": ["a", [5, 6]], "dimensions": 2, "embd_normalize": 1},
    "/tokenize": {"content": ["a", 5], "with_pieces": True},
    "/apply-template": {"messages": [USER], "functions": [FUNCTION], "function_call": "auto"},
}
WRONG = [
    None, True, 0, -1, 2**31, 10**30, 10**400, 1e308, -0.5, "", "a", "\0", "assistant", "{", "²",
    "9" * 5000, [], [None], [[]], [{}], [-1], ["a", 1], {}, {"type": []}, {"²": 1}, {"9" * 5000: 1},
]
# fmt: on


@pytest.fixture(scope="module")
def server(small_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slots")
    flags = "-n", 3, "-c", 2048, "--chat-template", CHATML, "--slot-save-path", folder
    with serving("-m", small_file, *flags, "-t", 1) as server:
        yield server
        assert server.metric("llamaloom:pages_held") == 0


def test_every_response_is_as_our_openapi_document_says(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", server.url + "/openapi.json"]
    command += ["--checks", CHECKS, "--phases", "examples,fuzzing", "--seed", "0", "--no-color"]
    command += ["--max-examples", str(15 * SCALE), "--suppress-health-check", "all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.metric("llamaloom:responses_total", status="200") > 50


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("path", REAL)
def test_a_request_with_a_wrong_part_is_answered_or_refused(server, path):
    assert server.post(path, **REAL[path]).status_code == 200
    cases = [(place, wrong) for place, _ in enumerate(places(REAL[path])) for wrong in WRONG]
    for place, wrong in random.Random(0).sample(cases, min(60 * SCALE, len(cases))):
        holder, key = list(places(body := copy.deepcopy(REAL[path])))[place]
        holder[key] = wrong
        response = server.http.post(path, json=body)
        assert response.status_code in (200, 400) and "server_error" not in response.text, (
            key,
            holder[key],
            server.log[-900:],
        )
