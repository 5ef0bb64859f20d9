"""`stop` ends a chat's answer, and neither its reasoning nor its tool calls."""

import pytest

from llamaloom import Engine, Llama
from tests.api.test_chat import saying
from tests.checkpoints import CHATML

REPLY = "Q: easy</think>Four. Q: five"


@pytest.fixture(scope="module")
def engine(small_file):
    with Engine(small_file, chat_template=CHATML + "<think>") as engine:
        yield engine


def test_whole_and_streamed_with_their_logprobs(engine):
    options = {"stop": ["Q:", "think"], "logprobs": 0}
    whole = engine.chat("Go.", **saying(engine, REPLY), **options)
    assert (whole.reasoning_content, whole.text, whole.finish_reason) == (
        "Q: easy",
        "Four. ",
        "stop",
    )
    assert "".join(entry.text for entry in whole.logprobs) == "Q: easy</think>Four. "
    messages = [{"role": "user", "content": "Go."}]
    chunks = list(engine.stream(messages, **saying(engine, REPLY), **options))
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [entry for chunk in chunks for entry in chunk.logprobs] == whole.logprobs


def test_reasoning_that_stays_in_the_text_is_no_answer(engine):
    answer = engine.chat("Go.", **saying(engine, REPLY), stop="Q:", reasoning_format="none")
    assert answer.text == "Q: easy</think>Four. "


def test_a_call_is_not_cut(engine):
    reply = '</think>{"name": "f", "arguments": {"x": "Q: e"}}'
    tool = {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}
    answer = engine.chat("Go.", **saying(engine, reply), stop=["Q:", "}"], tools=[tool])
    assert (answer.finish_reason, answer.tool_calls[0].arguments) == ("tool_calls", '{"x": "Q: e"}')


def test_llama(small_file, engine):
    with Llama(small_file, chat_format=CHATML + "<think>", verbose=False) as model:
        messages = [{"role": "user", "content": "Go."}]
        response = model.create_chat_completion(messages, stop="Q:", **saying(engine, REPLY))
    assert response["choices"][0]["message"]["content"] == "Four. "
