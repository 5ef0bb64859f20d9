"""Keep-alives, so frequent that they come before the first token and among the rest."""

import itertools

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletionChunk

from tests.checkpoints import CHATML
from tests.server import serving, test_anthropic, test_ollama, test_openai
from tests.server.test_custom_tools import read_event

LONG = "word " * 150
MESSAGES = [{"role": "user", "content": LONG}]
OWN = {"cache_prompt": False, "regex": "[a-z]{20}"}


@pytest.fixture(scope="module")
def server(small_file):
    flags = "--sse-ping-interval", 0.001, "-np", 1, "-t", 1, "-c", 2048, "--temp", 0
    with serving("-m", small_file, "--chat-template", CHATML, *flags) as server:
        yield server


def test_messages_get_pings(server):
    kinds = [one["type"] for one in server.events("/v1/messages", messages=MESSAGES, **OWN)]
    assert kinds[:3] == ["message_start", "ping", "ping"] and kinds[-1] == "message_stop"
    asked = {"model": "", "max_tokens": 40, "messages": MESSAGES, "extra_body": OWN}
    with test_anthropic.client_of(server) as client, client.messages.stream(**asked) as stream:
        streamed, whole = stream.get_final_message(), client.messages.create(**asked)
    assert (streamed.content[0].text, streamed.usage) == (whole.content[0].text, whole.usage)


def test_ollamas_stream_gets_empty_parts(server):
    *parts, _ = test_ollama.lines(
        server,
        messages=[{"role": "user", "content": "new " * 150}],
        options={"regex": OWN["regex"]},
    )
    texts = [part["message"]["content"] for part in parts]
    assert texts[0] == "" and len("".join(texts)) == 20


def test_claude_code_gets_events_that_are_no_pings(server):
    asked = {"model": "", "max_tokens": 40, "messages": MESSAGES, "extra_body": OWN}
    asked["extra_headers"] = {"User-Agent": "claude-cli/2.1.358 (external, sdk-cli)"}
    with test_anthropic.client_of(server) as client, client.messages.stream(**asked) as stream:
        _, first, second, *_ = stream
        streamed, whole = stream.get_final_message(), client.messages.create(**asked)
    assert (first.type, second.type, first.delta.stop_reason) == (*["message_delta"] * 2, None)
    assert (streamed.content[0].text, streamed.usage) == (whole.content[0].text, whole.usage)
    assert streamed.stop_reason == "end_turn"


def test_responses_get_events(server):
    events = list(map(read_event, server.events("/v1/responses", input=LONG, **OWN)))
    assert [one.type for one in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    assert [one.sequence_number for one in events] == list(range(len(events)))
    deltas = [one.delta for one in events if one.type == "response.output_text.delta"]
    asked = {"model": "", "input": LONG, "extra_body": OWN}
    with test_openai.client_of(server) as client, client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == "".join(deltas)


def test_chat_completions_get_empty_parts(server):
    parts = server.events("/v1/chat/completions", messages=MESSAGES, n=2, **OWN)
    choices = [ChatCompletionChunk.model_validate(part).choices[0] for part in parts]
    assert [one.delta.to_dict() for one in choices[:2]] == [{"role": "assistant"}, {}]
    for index in range(2):
        assert [one for one in choices if one.index == index][-1].finish_reason == "stop"
    asked = {"model": "", "messages": MESSAGES, "extra_body": OWN}
    with test_openai.client_of(server) as client, client.chat.completions.stream(**asked) as stream:
        streamed, whole = stream.get_final_completion(), client.chat.completions.create(**asked)
    assert streamed.choices[0].message.content == whole.choices[0].message.content


def test_completions_get_empty_parts_or_comments(server):
    parts = server.events("/v1/completions", prompt=LONG, **OWN)
    whole = Completion.model_validate(server.ok("/v1/completions", prompt=LONG, **OWN))
    texts = [part["choices"][0]["text"] for part in parts]
    assert texts[0] == "" and "".join(texts) == whole.choices[0].text
    assert server.post("/completion", prompt=LONG, stream=True, **OWN).text.startswith(":\n\n")


def test_a_queued_request_gets_them(server):
    busy = {"prompt": "a", "stream": True, "ignore_eos": True}
    waiting = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with server.http.stream("POST", "/completion", json=busy) as first:
        running = first.iter_lines()
        next(line for line in running if line.startswith("data"))
        with server.http.stream("POST", "/v1/messages", json=waiting) as second:
            names = (line for line in second.iter_lines() if line.startswith("event"))
            assert list(itertools.islice(names, 4))[1:] == ["event: ping"] * 3


def test_an_error_that_is_known_at_once_keeps_its_status(server):
    response = server.post("/v1/messages", messages=MESSAGES, temperature="hot", stream=True)
    assert response.status_code == 400
