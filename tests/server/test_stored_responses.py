"""`previous_response_id` and the store behind it."""

import random

import openai
import pytest

from llamaloom.server.response_store import ResponseStore, StoredResponse
from tests.server.test_openai import client_of

ASKED = {"model": "", "max_output_tokens": 8, "extra_body": {"regex": "[a-z]{3}"}}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def client(agent_server):
    with client_of(agent_server) as client:
        yield client


def test_going_on_from_a_response_is_sending_the_whole_conversation(client):
    first = client.responses.create(input="One", instructions="Not carried over.", **ASKED)
    with client.responses.stream(input="Two", previous_response_id=first.id, **ASKED) as stream:
        second = stream.get_final_response()
    client.responses.delete(first.id)
    third = client.responses.create(input="Three", previous_response_id=second.id, **ASKED)
    assert third.previous_response_id == second.id
    said = [{"role": "assistant", "content": one.output_text} for one in (first, second)]
    reference = {"type": "item_reference", "id": second.output[0].id}
    for reply in said[1], reference:
        history = [user("One"), said[0], user("Two"), reply, user("Three")]
        whole = client.responses.create(input=history, **ASKED)
        assert whole.output_text == third.output_text
        assert whole.usage.input_tokens == third.usage.input_tokens
    counted = client.responses.input_tokens.count(input="Three", previous_response_id=second.id)
    assert counted.input_tokens == third.usage.input_tokens


def test_reasoning_that_ends_the_input_is_not_continued(client):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see."}]}
    first = client.responses.create(input=[user("One")], **ASKED)
    retried = client.responses.create(input=[user("One"), thought], **ASKED)
    assert retried.usage.input_tokens == first.usage.input_tokens


def assert_absent(client, response):
    for route in client.responses.retrieve, client.responses.delete:
        with pytest.raises(openai.NotFoundError):
            route(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.create(input=[{"id": response.output[0].id}], **ASKED)
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(input="a", previous_response_id=response.id, **ASKED)
    assert caught.value.code == "previous_response_not_found"


def test_only_its_own_key_finds_a_response(client):
    response = client.responses.create(input="Secret", **ASKED)
    assert_absent(client.with_options(api_key="other"), response)
    assert client.responses.retrieve(response.id) == response
    client.responses.delete(response.id)
    assert_absent(client, response)


def test_a_response_says_if_it_was_not_stored(client):
    for change in {"store": False}, {"metadata": {"large": "a" * (1 << 20)}}:
        response = client.responses.create(input="a", **ASKED, **change)
        assert response.to_dict()["store"] is False
        assert_absent(client, response)


def test_a_key_evicts_only_its_own_responses(client):
    other = client.with_options(api_key="other")
    kept, evicted = (one.responses.create(input="a", **ASKED) for one in (other, client))
    for _ in range(3):
        client.responses.create(input="a", metadata={"large": "a" * 400_000}, **ASKED)
    assert_absent(client, evicted)
    assert other.responses.retrieve(kept.id) == kept


def test_the_store_keeps_the_most_recently_used_that_fit():
    rng, store, expected = random.Random(0), ResponseStore(20_000), []
    for number in range(300):
        stored = StoredResponse(b"r", b"i" * rng.randrange(6000), {f"item{number}": b"o"})
        assert store.put(str(number), stored)
        expected.append((number, stored))
        while sum(one.size for _, one in expected) > 20_000:
            gone, _ = expected.pop(0)
            assert store.get(str(gone)) is store.item(f"item{gone}") is None
        expected.append(used := expected.pop(rng.randrange(len(expected))))
        assert store.get(str(used[0])) is used[1]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_code_that_codex_knows(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="", input="word " * 5000, stream=stream)
    assert caught.value.code == "context_length_exceeded"
