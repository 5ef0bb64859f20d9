"""OpenAI's namespaces, custom tools, tool search and forms of reasoning."""

import json
import random
import re

import llguidance
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from llamaloom.errors import ConstraintError
from llamaloom.server.routes.openai.tool_grammars import to_pattern
from llamaloom.server.routes.openai.tools import CustomInput
from tests.server.test_openai import client_of

HI = {"role": "user", "content": "Hi"}
FIXED = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
FIXED["additionalProperties"] = False
ADD = {"type": "function", "name": "add", "parameters": FIXED, "strict": False}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Notes.", "tools": [ADD]}
EDITS = r"""
start: "*** Begin" LF change~1..2 "*** End" LF?  // A comment.
?change: "+" /(.)/ LF -> added
    | ("-" | "@@ ") [NUMBER] LF
NUMBER: "0".."9"+
%import common.LF
"""
GRAMMARS = {
    "regex": (r'^say "[ab]{2}"\n$', r'say "[ab]{2}"\n'),
    "lark": ('start: "a\\n" pair~2\npair: "(" ("x" | "y") ")"', r"a\n(\([xy]\)){2}"),
}
read_event = pydantic.TypeAdapter(ResponseStreamEvent).validate_python


@pytest.fixture(scope="module")
def client(agent_server):
    with client_of(agent_server) as client:
        yield client


def only_item(server, **asked):
    """The one item of a response, which is the same whole and streamed, and the stream's events."""
    asked |= {"max_output_tokens": 300, "parallel_tool_calls": False}
    [whole] = Response.model_validate(server.ok("/v1/responses", **asked)).output
    events = list(map(read_event, server.events("/v1/responses", **asked)))
    [item] = events[-1].response.output
    assert item == events[-2].item and item.status == "completed"
    own = {"id", "call_id"}
    assert item.model_dump(exclude=own) == whole.model_dump(exclude=own)
    return item, events


def assert_same_prompt(server, items, tools, messages, functions):
    expected = server.ok("/v1/chat/completions/input_tokens", messages=messages, tools=functions)
    assert server.ok("/v1/responses/input_tokens", input=items, tools=tools) == expected


def test_a_call_comes_back_with_its_namespace(agent_server):
    tools = [NOTES, ADD, {"type": "web_search"}]
    for namespace in "mcp__notes", None:
        choice = {"type": "function", "name": "add", "namespace": namespace}
        call, _ = only_item(agent_server, input="Hi", tools=tools, tool_choice=choice)
        assert (call.namespace, call.name, json.loads(call.arguments)) == (
            namespace,
            "add",
            {"n": 7},
        )
    sent = call.to_dict() | {"namespace": "mcp__notes"}
    flat = {"name": "mcp__notes__add", "arguments": call.arguments}
    assert_same_prompt(
        agent_server,
        [HI, sent, {"type": "function_call_output", "call_id": call.call_id, "output": "8"}],
        [NOTES],
        [HI, {"role": "assistant", "tool_calls": [flat]}, {"role": "tool", "content": "8"}],
        [ADD | {"name": "mcp__notes__add", "description": "Notes."}],
    )


@pytest.mark.parametrize("syntax", GRAMMARS)
def test_a_custom_tools_input_follows_its_grammar(agent_server, syntax):
    definition, expected = GRAMMARS[syntax]
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    asked = {"tools": [{"type": "custom", "name": "say", "format": form}]}
    choice = {"type": "custom", "name": "say"}
    call, events = only_item(agent_server, input="Hi", tool_choice=choice, **asked)
    assert call.type == "custom_tool_call" and re.fullmatch(expected, call.input)
    deltas = [one.delta for one in events if one.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == events[-3].input == call.input and len(deltas) > 1

    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    chat = {"tools": [{"type": "custom", "custom": {"name": "say", "format": grammar}}]}
    chat |= {"tool_choice": {"type": "custom", "custom": {"name": "say"}}, "messages": [HI]}
    answer = ChatCompletion.model_validate(agent_server.ok("/v1/chat/completions", **chat))
    message = answer.choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "say", "input": call.input}
    deltas = [
        one["choices"][0]["delta"] for one in agent_server.events("/v1/chat/completions", **chat)
    ]
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "say")
    assert "".join(part["custom"]["input"] for part in parts) == call.input

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Said."}
    function = {"name": "say", "arguments": json.dumps({"input": call.input})}
    for reply in message.to_dict(), {"role": "assistant", "tool_calls": [function]}:
        history = [HI, reply, {"role": "tool", "content": "Said."}]
        items = [HI, call.to_dict(), output]
        assert_same_prompt(agent_server, items, asked["tools"], history, chat["tools"])


def test_a_recursive_grammar_is_described_with_a_warning(agent_server):
    form = {"type": "grammar", "syntax": "lark", "definition": 'start: "(" start? ")"'}
    tools = [{"type": "custom", "name": "nest", "format": form}]
    response = agent_server.post("/v1/responses", input="Hi", tools=tools, max_output_tokens=1)
    assert response.status_code == 200
    assert "not enforced: it is recursive" in response.headers["x-llamaloom-warning"]


def test_a_search_loads_tools_without_changing_the_prefix(agent_server, client):
    search = {"type": "tool_search", "execution": "client", "parameters": FIXED}
    deferred = NOTES | {"tools": [ADD | {"defer_loading": True}]}
    call, events = only_item(
        agent_server,
        input=[HI],
        tools=[search],
        tool_choice={
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "tool_search"}],
        },
    )
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"n": 7})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    asked = {"model": "", "input": [HI, call, found], "tools": [search, deferred]}
    usage = client.responses.create(**asked, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens >= events[-1].response.usage.input_tokens - 16
    choice = {"type": "function", "name": "add", "namespace": "mcp__notes"}
    [used] = client.responses.create(**asked | {"tools": [search]}, tool_choice=choice).output
    assert (used.namespace, used.name) == ("mcp__notes", "add")


def test_the_input_of_a_custom_tool_is_read_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a \n"\\/é\t😀u{}', k=rng.randrange(12)))
        layout = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
        rest, reader, read = json.dumps({"input": text}, **layout), CustomInput(), ""
        while rest:
            size = rng.randint(1, 4)
            read, rest = read + reader.add(rest[:size]), rest[size:]
        assert read == text


class Bytes:
    """A tokenizer for llguidance, with one token for each byte."""

    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def test_a_grammars_regex_accepts_what_llguidance_accepts():
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
    matcher = llguidance.LLMatcher(tokenizer, EDITS, log_level=0)
    regex, rng, accepted = re.compile(to_pattern("lark", EDITS)), random.Random(0), 0
    lines = ["+a\n", "+\r\n", "+\n", "+ab\n", "-\n", "-12\n", "@@ 3\n", "@@\n", "-x\n"]
    for _ in range(300):
        middle = "".join(rng.choices(lines, k=rng.randrange(4)))
        text = f"*** Begin\n{middle}*** End" + rng.choice(["", "\n", "\n\n"])
        copy = matcher.deep_copy()
        expected = copy.consume_tokens(list(text.encode())) and copy.is_accepting()
        assert bool(regex.fullmatch(text)) == expected, text
        accepted += expected
    assert 20 < accepted < 280


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ('start: "a"\n%ignore " "', "not supported"),
        ("start: missing", "not defined"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"',
            "too large",
        ),
    ],
)
def test_a_grammar_without_a_regex_says_why(grammar, why):
    with pytest.raises(ConstraintError, match=why):
        to_pattern("lark", grammar)


def test_reasoning_may_be_an_object(thinking_server):
    def answer(**fields):
        asked = {"messages": [HI], "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        return thinking_server.ok("/v1/chat/completions", **asked, **fields)["choices"][0][
            "message"
        ]

    assert answer(reasoning={"max_tokens": 3}) == answer(reasoning_budget=3) != answer()
    assert answer(reasoning={"enabled": False}) == answer(reasoning=False) != answer()
    assert answer(reasoning={"effort": "none"}) == answer(reasoning_effort="none") != answer()
    response = thinking_server.post(
        "/v1/chat/completions", messages=[HI], max_tokens=1, reasoning={"exclude": True}
    )
    assert "reasoning.exclude" in response.headers["x-llamaloom-warning"]


@pytest.mark.parametrize(
    "field",
    [{"reasoning": "Hmm."}, {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]}],
)
def test_the_reasoning_of_the_history_has_other_names(agent_server, field):
    history = [HI, {"role": "assistant", "content": "Yes.", **field}, HI]
    assert "Hmm.Yes." in agent_server.ok("/apply-template", messages=history)["prompt"]
