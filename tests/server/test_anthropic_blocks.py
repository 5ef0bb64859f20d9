"""The blocks that agents send to the Messages API."""

import anthropic
import pytest

from llamaloom.errors import UnsupportedError
from llamaloom.server.routes.anthropic.content import Conversation
from tests.server.test_anthropic import client_of

HI = {"role": "user", "content": "Hi"}
RULES = {"type": "text", "text": "Be brief. " * 20}
FIXED = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
FIXED["additionalProperties"] = False
SEARCH = {"name": "search", "input_schema": FIXED}
LOOK = {"name": "look", "description": "Looks up.", "input_schema": FIXED, "defer_loading": True}
USE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}],
}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


def text(value):
    return {"type": "text", "text": value}


def result(*blocks):
    block = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return {"role": "user", "content": [block]}


@pytest.fixture(scope="module")
def client(agent_server):
    with client_of(agent_server) as client:
        yield client


def count(client, *messages, **asked):
    return client.messages.count_tokens(model="", messages=messages, **asked).input_tokens


@pytest.mark.parametrize(
    "fields", ["cc_version=2.1.9.abc; cc_entrypoint=cli; cch=1a2b3;", "cc_version=2.1.358.ab5"]
)
def test_the_billing_header_is_no_part_of_the_prompt(client, fields):
    header, asked = f"x-anthropic-billing-header: {fields}", {"model": "", "max_tokens": 1}
    client.messages.create(system=[RULES], messages=[HI], **asked)
    for system in [text(header), RULES], f"{header}\n{RULES['text']}":
        usage = client.messages.create(system=system, messages=[HI], **asked).usage
        assert usage.input_tokens <= 16
        assert usage.input_tokens + usage.cache_read_input_tokens == count(
            client, HI, system=[RULES]
        )
    quoted = {"role": "user", "content": header}
    assert Conversation("", [quoted], []).messages[0]["content"] == header


@pytest.mark.parametrize(
    ("block", "said"),
    [
        (
            {"type": "document", "title": "T", "context": "C"}
            | {"source": {"type": "text", "media_type": "text/plain", "data": "A paper."}},
            "<document>\n<title>T</title>\n<context>C</context>\nA paper.\n</document>",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}},
            "<document>\na\nb\n</document>",
        ),
        (
            {"type": "search_result", "source": "S", "title": "T", "content": [text("a")]},
            "<search_result>\n<source>S</source>\n<title>T</title>\na\n</search_result>",
        ),
    ],
)
def test_documents_and_search_results_are_text(client, block, said):
    for history in (
        lambda one: [{"role": "user", "content": [one]}],
        lambda one: [HI, USE, result(one)],
    ):
        assert Conversation("", history(block), []).messages[-1]["content"] == said
        assert count(client, *history(block)) == count(client, *history(text(said)))


def test_a_pdf_is_refused_unless_a_tool_gave_it(agent_server):
    with pytest.raises(UnsupportedError, match="PDF"):
        Conversation("", [{"role": "user", "content": [PDF]}], [])
    history = [HI, USE, result(PDF | {"citations": {"enabled": True}})]
    assert "could not be read" in Conversation("", history, []).messages[-1]["content"]
    response = agent_server.post("/v1/messages/count_tokens", messages=history)
    warning = response.headers["x-llamaloom-warning"]
    assert "document is not text" in warning and "citations" in warning


def test_loading_a_deferred_tool_keeps_the_prefix(client):
    before = count(client, HI, tools=[SEARCH])
    assert count(client, HI, tools=[SEARCH, LOOK]) == before
    client.messages.create(model="", max_tokens=1, messages=[HI], tools=[SEARCH])
    history = [HI, USE, result({"type": "tool_reference", "tool_name": "look"})]
    assert '"Looks up."' in Conversation("", history, [SEARCH, LOOK]).messages[-1]["content"]
    asked = {"model": "", "max_tokens": 200, "messages": history, "tools": [SEARCH, LOOK]}
    answer = client.messages.create(**asked, tool_choice={"type": "any"})
    assert answer.usage.cache_read_input_tokens >= before - 16
    [use] = client.messages.create(**asked, tool_choice={"type": "tool", "name": "look"}).content
    assert (use.name, use.input) == ("look", {"n": 7})


def test_tools_are_not_deferred_to_a_search_that_never_runs(client):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    listed = count(client, HI, tools=[SEARCH, LOOK | {"defer_loading": False}])
    assert count(client, HI, tools=[hosted, SEARCH, LOOK]) == listed


def test_system_messages_keep_their_place_and_change_the_tools():
    def system(*blocks, **more):
        return {"role": "system", "content": list(blocks), **more}

    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOK}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}}
    once = system(text("Once."), clear_at="next_user_message")
    chat = Conversation("", [HI, once, HI, system(added, removed), system(), once], [SEARCH])
    assert [one["role"] for one in chat.messages] == ["user", "user", "system", "system"]
    assert "Looks up." in chat.messages[2]["content"] and chat.messages[3]["content"] == "Once."
    assert [tool["name"] for tool in chat.tools] == ["look"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_that_make_claude_code_compact(client, stream):
    long = [{"role": "user", "content": "word " * 5000}]
    with pytest.raises(anthropic.BadRequestError, match="exceeds the available context size"):
        client.messages.create(model="", max_tokens=1, messages=long, stream=stream)


def test_a_full_context_is_told_from_max_tokens(thinking_server):
    asked = {"messages": [HI], "ignore_eos": True}
    full = thinking_server.ok("/v1/messages", max_tokens=32000, **asked)
    assert full["stop_reason"] == "model_context_window_exceeded"
    assert thinking_server.ok("/v1/messages", max_tokens=9, **asked)["stop_reason"] == "max_tokens"
