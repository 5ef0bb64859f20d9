"""Tools that are odd or many never get a chat refused, and change no prompt that renders."""

import functools
import re
import warnings
from types import SimpleNamespace

import pytest

from benchmarks.many_tools import mixed_tool
from llamaloom.chat import Chat, tool_list_cache
from llamaloom.chat.template import ChatTemplate
from llamaloom.config.chat import ChatOptions
from llamaloom.errors import ChatTemplateError
from llamaloom.plugins import installed_plugins
from tests.llama_source import template_paths
from tests.samplers.helpers import Walk
from tests.tokenizers_.helpers import decode, small_bpe

QUESTION = {"role": "user", "content": "Question?"}
MARK = re.compile(r"<[|｜][^<>\s]*>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>")
ODD = [
    True,
    None,
    {},
    {"type": ["string", "null"]},
    {"type": ["array", "null"], "items": True},
    {"type": "array"},
    {"type": "array", "items": [{"type": "string"}, {}]},
    {"type": "object", "properties": {"a": False}, "required": None, "additionalProperties": False},
    {"type": "integer", "enum": [1, None], "default": 1, "description": None},
    {"type": "string", "enum": ["a"], "default": None, "description": 5},
    {"oneOf": [{"const": 1}, True], "default": [1]},
    {"$ref": "#"},
    {"type": "dict", "properties": [], "required": True},
]
ODD_TOOLS = [
    {"name": f"odd{n}_", "parameters": {"properties": {f"key{n}_": one}}}
    for n, one in enumerate(ODD)
]
ODD_TOOLS += [
    {"name": "odd20_", "parameters": {"properties": None, "required": None, "type": ["object"]}},
    {"name": "odd21_", "parameters": {"anyOf": [{"required": ["a"]}]}, "description": None},
]


def new_chat(source):
    marks = ["<s>", "</s>", *sorted(set(MARK.findall(source)) - {"<s>", "</s>"})]
    tokenizer = small_bpe(control=marks, bos_token_id=257, eos_token_id=258)
    file = SimpleNamespace(metadata={"tokenizer.chat_template": source}, path="model.gguf")
    return tokenizer, Chat(tokenizer, file, installed_plugins())


@functools.cache
def chats():
    """Of each of llama.cpp's templates that reads tools, and can show a plain one."""
    found = {}
    for path in template_paths():
        if "tools" in (source := path.read_text("utf-8")):
            tokenizer, chat = new_chat(source)
            try:
                chat.prepare([QUESTION], ChatOptions(tools=[{"name": "f"}]))
            except ChatTemplateError:
                continue
            found[path.stem] = tokenizer, chat
    assert len(found) > 60
    return found


def test_every_template_shows_tools_with_odd_schemas():
    for name, (tokenizer, chat) in chats().items():
        tokens = chat.prepare([QUESTION], ChatOptions(tools=ODD_TOOLS)).tokens
        prompt = decode(tokenizer, tokens).decode()
        assert all(tool["name"] in prompt for tool in ODD_TOOLS), name


def test_the_cached_head_gives_the_tokens_of_the_whole_rendering(monkeypatch):
    monkeypatch.setattr(tool_list_cache, "MIN_TOOLS", 3)
    options = ChatOptions(tools=[{"name": f"t{n}", "description": "<b>"} for n in range(4)])
    steps = [[QUESTION]]
    for number, name in enumerate(["t0", "t2"]):
        call = {"id": f"abcdefgh{number}", "name": name, "arguments": {}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
        steps.append([{"role": "assistant", "tool_calls": [call]}, result])
        steps.append([{"role": "assistant", "content": "Yes."}, QUESTION])
    for name, (tokenizer, chat) in chats().items():
        messages = []
        for step in steps:
            turn = chat.prepare(messages := messages + step, options)
            prompt = decode(tokenizer, turn.tokens).decode()
            assert prompt.removeprefix("<s>") == turn.render().removeprefix("<s>"), name


def test_another_key_cannot_tell_by_the_time_that_a_head_is_cached(monkeypatch):
    _, chat = new_chat(
        "{{ tools|tojson }}{% for m in messages %}{{ m.content }}{% endfor %}" + "." * 99
    )
    options = ChatOptions(tools=[{"name": f"t{n}"} for n in range(tool_list_cache.MIN_TOOLS)])
    encode, calls, counts = ChatTemplate.encode, [], []
    monkeypatch.setattr(ChatTemplate, "encode", lambda *a, **k: calls.append(1) or encode(*a, **k))
    for salt in "one", "one", "two", "one":
        calls.clear()
        chat.prepare([QUESTION], options, cache_salt=salt)
        counts.append(len(calls))
    assert counts == [2, 1, 2, 1]


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_a_schema_under_anthropics_or_mcps_key_is_the_tools_parameters(key):
    tokenizer, chat = chats()["Qwen-Qwen3-0.6B"]
    schema = mixed_tool(0)["parameters"]
    given, usual = (
        chat.prepare(
            [QUESTION], ChatOptions(tools=[{"name": "f", "description": "", name: schema}])
        )
        for name in (key, "parameters")
    )
    assert given.tokens == usual.tokens
    call = '<tool_call>\n{"name": "f", "arguments": {"p0_0": "a"}}\n</tool_call>'
    assert Walk(tokenizer, frame=given.frame).accepts(call)


def test_five_hundred_tools_are_each_held_to_their_own_schema():
    tokenizer, chat = chats()["Qwen3-Coder"]
    turn = chat.prepare([QUESTION], ChatOptions(tools=list(map(mixed_tool, range(500)))))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        walk = Walk(tokenizer, frame=turn.frame)
    call = (
        "<tool_call>\n<function=t499>\n<parameter=p499_1>\n{}\n</parameter>\n"
        "<parameter=p499_0>\na\n</parameter>\n</function>\n</tool_call>"
    )
    assert (walk.accepts(call.format(599)), walk.accepts(call.format(600))) == (True, False)


@pytest.mark.parametrize("more", [{}, {"additionalProperties": True}])
def test_a_model_that_knows_no_tools_gets_unlisted_keys_only_if_the_schema_says_so(more):
    tokenizer, chat = new_chat("{% for m in messages %}{{ m.content }}{% endfor %}")
    tool = {"name": "f", "parameters": {"properties": {"a": {}}, "required": ["a"]} | more}
    walk = Walk(tokenizer, frame=chat.prepare([QUESTION], ChatOptions(tools=[tool])).frame)
    assert walk.accepts('{"name": "f", "arguments": {"a": 1}}')
    assert walk.accepts('{"name": "f", "arguments": {"a": 1, "b": 2}}') == bool(more)
