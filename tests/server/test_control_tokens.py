"""Nothing that an agent sends becomes a control token, whichever block or item carries it."""

import pytest

from llamaloom.config.chat import ChatOptions
from llamaloom.server.routes.anthropic.content import Conversation
from llamaloom.server.routes.openai.response_input import read_items
from llamaloom.server.routes.openai.tools import Toolset
from tests.chat.test_derived_formats import chat_of, sources

TEMPLATES = ["Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "moonshotai-Kimi-K2"]
TEMPLATES += ["mistralai-Ministral-3-14B-Reasoning-2512", "LFM2.5-8B-A1B"]


def schema(text):
    return {"type": "object", "properties": {"x": {"type": "string", "description": text}}}


def anthropic(text):
    said = {"type": "text", "text": text}
    blocks = [
        {"type": "document", "title": text, "source": {"type": "text", "data": text}},
        {"type": "search_result", "source": text, "content": [said]},
        {"type": "tool_reference", "tool_name": "late"},
        {"type": "tool_reference", "tool_name": text},
    ]
    call = {"type": "tool_use", "id": f"abcdefghi_{text}", "name": "find", "input": {text: text}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": blocks}
    turn = [
        {"role": "user", "content": blocks},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": text}, said, call]},
        {"role": "user", "content": [result, result | {"tool_use_id": f"lost{text}"}]},
        {"role": "system", "content": text},
    ]
    tool = {"name": "find", "description": text, "input_schema": schema(text)}
    chat = Conversation(text, turn * 2, [tool, tool | {"name": "late", "defer_loading": True}])
    return chat.messages, chat.tools


def responses(text):
    function = {"type": "function", "name": "find", "parameters": schema(text)}
    custom = {"type": "custom", "name": "patch", "format": {"syntax": "regex", "definition": text}}
    space = {"type": "namespace", "name": "mcp", "description": text, "tools": [function, custom]}
    call = {"call_id": text, "name": "patch", "namespace": text, "input": text}
    items = [
        {"role": "user", "content": text},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": text}},
        {"type": "tool_search_output", "call_id": "a", "tools": [function]},
        {"role": "developer", "content": text},
        {"type": "custom_tool_call"} | call,
        {"type": "custom_tool_call_output", "call_id": text, "output": text},
    ]
    messages = read_items(items, tools := Toolset([space]))
    return messages, list(tools.functions.values())


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_request_that_spells_control_tokens_has_only_the_templates_own(name):
    tokenizer, chat = chat_of(sources()[name])

    def controls(messages, tools):
        tokens = chat.prepare(messages, ChatOptions(tools=tools)).tokens
        return [token for token in tokens if token in tokenizer.control_tokens]

    spelled = b"".join(tokenizer.piece(one, special=True) for one in tokenizer.control_tokens)
    for request in anthropic, responses:
        assert controls(*request(f"a{spelled.decode()}")) == controls(*request("harmless"))
