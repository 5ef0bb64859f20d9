"""The Messages API, through Anthropic's own client."""

import anthropic
import pytest
from anthropic.types import Message

from tests.server.test_openai import FRANCE, WEATHER, Weather

GREEDY = {"model": "claude", "max_tokens": 30, "extra_body": {"temperature": 0}}


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(smollm_server):
    with client_of(smollm_server) as client:
        yield client


def test_a_message_is_the_engines_answer(client, smollm_engine):
    history = [{"role": "system", "content": "Be brief."}, *FRANCE]
    expected = smollm_engine.chat(history, temperature=0, max_tokens=30)
    asked = {"system": [{"type": "text", "text": "Be brief."}], "messages": FRANCE}
    whole = Message.model_validate_json(
        client.messages.with_raw_response.create(**asked, **GREEDY).http_response.text
    )
    with client.messages.stream(**asked, **GREEDY) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text == expected.text
        usage = stream.get_final_message().usage
    assert (whole.stop_reason, usage.output_tokens) == ("end_turn", len(expected.tokens))
    counted = client.messages.count_tokens(model="claude", **asked).input_tokens
    assert (
        counted
        == expected.usage.prompt_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )


def test_the_reason_for_stopping_is_given(client):
    stopped = client.messages.create(messages=FRANCE, stop_sequences=["Paris"], **GREEDY)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert (
        client.messages.create(messages=FRANCE, **GREEDY | {"max_tokens": 1}).stop_reason
        == "max_tokens"
    )


def test_a_tool_is_used_and_its_result_taken(client):
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}, **GREEDY}
    whole = client.messages.create(messages=WEATHER, **forced)
    with client.messages.stream(messages=WEATHER, **forced) as stream:
        [use] = stream.get_final_message().content
    assert (whole.stop_reason, whole.content[0].input) == ("tool_use", {"city": "Paris"})
    assert (use.name, use.input) == ("weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Snow"}
    history = [
        *WEATHER,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    final = client.messages.create(messages=history, **forced | {"tool_choice": {"type": "none"}})
    assert final.content[0].text


def test_thinking_is_a_block(thinking_server):
    asked = {"model": "", "max_tokens": 99, "messages": FRANCE}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 5}
    asked["extra_body"] = {"choices": ["yes"], "min_tokens": 9, "seed": 1}
    with client_of(thinking_server) as client, client.messages.stream(**asked) as stream:
        thought, said = stream.get_final_message().content
        assert thought.thinking == client.messages.create(**asked).content[0].thinking != ""
    assert said.text == "yes"


def test_an_image_is_refused_by_name(client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="without an image encoder"):
        client.messages.create(messages=[{"role": "user", "content": [image]}], **GREEDY)
