"""A published model calls two tools in turn, through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pytest

from llamaloom.hub import fetch_model
from tests.server import eventually, serving

pytestmark = pytest.mark.weights
QUESTION = "Find out which city Alice lives in. When you know it, get the temperature there."
TOOLS = {
    "get_city": ("Get the city that a person lives in.", "person"),
    "get_temperature": ("Get the temperature in a city.", "city"),
}
# Only the first result tells what to ask next. With parallel calls, the model guesses a city.
CALLS = [("get_city", {"person": "Alice"}), ("get_temperature", {"city": "Cusco"})]
RESULTS = ["Cusco", "13 degrees Celsius"]


def declared(schema_key):
    for name, (description, key) in TOOLS.items():
        schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
        yield {"name": name, "description": description, schema_key: schema}


@pytest.fixture(scope="module")
def server():
    flags = "-c", 2048, "--temp", 0, "--reasoning", "off"
    path = fetch_model("HuggingFaceTB/SmolLM3-3B:Q4_K_M")
    with serving("-m", path, *flags, ready=False) as server:
        eventually(lambda: server.get("/health").is_success, seconds=600)
        yield server


def test_a_loop_through_openais_client(server):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": one} for one in declared("parameters")]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def ask():
            asked = {"model": "", "messages": messages, "tools": tools, "max_tokens": 100}
            return client.chat.completions.create(**asked, parallel_tool_calls=False).choices[0]

        for expected, result in zip(CALLS, RESULTS, strict=True):
            message = ask().message
            assert len(message.tool_calls or ()) == 1, message
            [call] = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == expected
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = ask()
    assert answer.finish_reason == "stop" and "13" in answer.message.content, answer


def test_a_loop_through_anthropics_client(server):
    messages, tools = [{"role": "user", "content": QUESTION}], list(declared("input_schema"))
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:

        def ask():
            asked = {"model": "", "messages": messages, "tools": tools, "max_tokens": 100}
            choice = {"type": "auto", "disable_parallel_tool_use": True}
            with client.messages.stream(**asked, tool_choice=choice) as stream:
                return stream.get_final_message()

        for expected, result in zip(CALLS, RESULTS, strict=True):
            blocks = ask().content
            calls = [block for block in blocks if block.type == "tool_use"]
            assert [(call.name, call.input) for call in calls] == [expected], blocks
            answered = {"type": "tool_result", "tool_use_id": calls[0].id, "content": result}
            messages += [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": [answered]},
            ]
        answer = ask()
    assert answer.stop_reason == "end_turn" and "13" in answer.content[0].text, answer
