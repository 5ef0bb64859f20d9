"""Functions as tools, answers as typed values, and the short forms of a chat."""

import asyncio
import dataclasses
import datetime
import json
import pickle
import threading
from typing import Annotated, Literal, TypedDict

import numpy as np
import pydantic
import pytest
from typing_extensions import NotRequired

from llamaloom import Engine
from llamaloom.chat.messages import read_tools
from llamaloom.errors import InputError, LlamaloomWarning, OutputError
from tests.checkpoints import CHATML

HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = [{"role": "system", "content": "Be brief."}, *HELLO]
SHORT = {"max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def engine(small_file):
    with Engine(small_file, chat_template=CHATML, n_ctx=4096) as engine:
        yield engine


def saying(engine, *replies):
    """Options that make the model give these replies in turn."""
    tokenizer, starts = engine._model.tokenizer, []
    pieces = [tokenizer.piece(token) for token in range(engine._model.vocab_size)]

    def prefer(tokens, logits):
        if not starts or starts[-1] is None:
            starts.append(len(tokens))
        said = b"".join(pieces[token] for token in tokens[starts[-1] :])
        if not (rest := replies[starts.count(None)].encode()[len(said) :]):
            starts.append(None)
        logits[pieces.index(rest[:1]) if rest else tokenizer.eos] = 1e4
        return logits

    return {"logits_processor": prefer, "max_tokens": 200}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def run(engine, tools, *replies, asynchronous=False, **options):
    options = {"tools": tools, "tool_format": "hermes", **saying(engine, *replies), **options}
    if asynchronous:
        return asyncio.run(engine.arun_tools("Hello", **options))
    return engine.run_tools("Hello", **options)


def results(answer):
    return [one["content"] for one in answer.messages if one["role"] == "tool"]


class Model(pydantic.BaseModel):
    name: str


@dataclasses.dataclass
class Data:
    name: str


class Table(TypedDict):
    name: str
    size: NotRequired[int]


class Tables(TypedDict, total=False):
    rows: list[Table] | None


def later(day: "datetime.date", days: int = 1):
    """The day after."""
    return {"day": day + datetime.timedelta(days)}


def test_a_functions_signature_and_docstring_define_its_tool():
    def find(schema: Annotated[str, pydantic.Field(description="a")], *, by: Literal[1, 2] = 1):
        """Find it."""

    properties = {
        "schema": {"type": "string", "description": "a"},
        "by": {"type": "integer", "enum": [1, 2], "default": 1},
    }
    parameters = {"type": "object", "properties": properties, "required": ["schema"]}
    assert read_tools([find])["find"]["function"] == {
        "name": "find",
        "description": "Find it.",
        "parameters": parameters | {"additionalProperties": False},
    }


def test_chat_runs_no_function(engine):
    def ring():
        raise AssertionError

    answer = engine.chat("a", tools=[ring], tool_format="hermes", **saying(engine, call("ring")))
    assert [one.name for one in answer.tool_calls] == ["ring"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_loop_runs_calls_with_valid_arguments_and_reports_the_others(engine, asynchronous):
    replies = call("later", day="never"), call("later", day="2024-02-28"), "Done."
    answer = run(engine, [later], *replies, asynchronous=asynchronous, tool_choice="required")
    wrong, right = results(answer)
    assert wrong.startswith("Error: invalid arguments: day is 'never'")
    assert (json.loads(right), answer.text) == ({"day": "2024-02-29"}, "Done.")
    assert answer.messages[:1] == HELLO and answer.messages[-1] == answer.message
    prompt = engine.tokenize(answer.messages[:-1], tools=[later], tool_format="hermes")
    assert answer.usage.prompt_tokens == len(prompt)


def test_async_tools_are_awaited_and_plain_ones_leave_the_event_loop(engine):
    async def near(table: Table):
        return [table, threading.current_thread() is threading.main_thread()]

    def far():
        return threading.current_thread() is threading.main_thread()

    replies = call("near", table={"name": "a"}), call("far"), "Done."
    answer = run(engine, [near, far], *replies, asynchronous=True)
    assert results(answer) == ['[{"name":"a"},true]', "false"]
    with pytest.raises(InputError, match="near is async"):
        run(engine, [near, far], *replies)


def test_the_loop_is_bounded_and_runs_no_call_that_was_cut(engine):
    rings = []

    def ring():
        rings.append(1)

    with pytest.warns(LlamaloomWarning, match="max_rounds=2"):
        answer = run(engine, [ring], *[call("ring")] * 3, max_rounds=2)
    assert (len(rings), answer.tool_calls) == (2, [])
    cut = run(engine, [ring], call("ring"), max_tokens=len(call("ring")) - 14)
    assert (len(rings), cut.finish_reason) == (2, "length")


def test_a_tools_exception_reaches_the_caller(engine):
    def fail():
        Model(name=None)

    with pytest.raises(pydantic.ValidationError):
        run(engine, [fail], call("fail"), "Done.")


def test_what_the_loop_cannot_run_is_refused_first(engine):
    def many(*texts): ...
    def locked(lock: threading.Thread): ...
    def unknown(a: "Missing"): ...  # noqa: F821

    for options, cause in [
        ({"tools": [Model]}, "Give a function to run"),
        ({"tools": later}, "Give a list"),
        ({"tools": [many]}, "texts is variadic"),
        ({"tools": [locked]}, "locked cannot be a tool"),
        ({"tools": [unknown]}, "Missing"),
        ({"tools": [later, later]}, "Two tools"),
        ({"tools": [later], "n": 2}, "one chat"),
        ({"tools": [later], "max_rounds": 0}, "max_rounds"),
    ]:
        with pytest.raises(InputError, match=cause):
            engine.run_tools("a", **options)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Model, '{"name": "a"}', Model(name="a")),
        (Data, '{"name": "a"}', Data("a")),
        (Table, '{"name": "a"}', {"name": "a"}),
        (Tables, '{"rows": [{"name": "a"}]}', {"rows": [{"name": "a"}]}),
        (list[Model], '[{"name": "a"}]', [Model(name="a")]),
        (list[Data], '[{"name": "a"}]', [Data("a")]),
        (list[Table], '[{"name": "a", "size": 2}]', [{"name": "a", "size": 2}]),
    ],
)
def test_an_answer_is_parsed_as_its_type(engine, kind, text, value):
    answer = engine.chat("a", json_schema=kind, **saying(engine, text))
    assert answer.parsed == pickle.loads(pickle.dumps(answer)).parsed == value
    assert json.dumps(dataclasses.asdict(answer))
    *_, last = engine.chat("a", stream=True, response_format=kind, **saying(engine, text))
    assert last.completion.parsed == value


def test_parsed_is_plain_json_for_a_schema_and_never_a_part_of_a_value(engine):
    assert engine.generate("a", json_schema={"const": [1]}).parsed == [1]
    assert engine.generate("a", **SHORT).parsed is None
    cut = engine.chat("a", json_schema=int, **saying(engine, "12345") | {"max_tokens": 2})
    with pytest.raises(OutputError, match="cut off"):
        _ = cut.parsed
    even = Annotated[int, pydantic.AfterValidator(lambda n: int(str(n / 2).removesuffix(".0")))]
    with pytest.raises(OutputError, match="does not fit"):
        _ = engine.chat("a", json_schema=even, **saying(engine, "3")).parsed
    with pytest.raises(InputError, match="no JSON Schema"):
        engine.chat("a", json_schema=threading.Thread)


def test_a_tool_loop_ends_in_a_parsed_answer(engine):
    replies = call("later", day="2024-02-28"), '{"name": "a"}'
    assert run(engine, [later], *replies, json_schema=Data).parsed == Data("a")


def test_system_is_a_first_message_and_a_plain_text_streams_as_a_chat(engine):
    assert engine.tokenize("Hello", system="Be brief.") == engine.tokenize(BRIEF)
    expected = engine.chat(BRIEF, **SHORT)

    async def streamed():
        stream = await engine.achat("Hello", system="Be brief.", stream=True, **SHORT)
        return [chunk async for chunk in stream][-1].completion

    *_, last = engine.chat("Hello", system="Be brief.", stream=True, **SHORT)
    several = engine.chat(["Hello", HELLO], system="Be brief.", **SHORT)
    for answer in last.completion, asyncio.run(streamed()), *several:
        assert answer.tokens == expected.tokens
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    with pytest.raises(InputError, match="system is an option of a chat"):
        engine.stream("Hello", system="Be brief.")


def test_intermediates_of_lists_and_chats_are_those_of_their_tokens(engine):
    def rows(given, **options):
        return engine.intermediates(given, "blk.0", **options)["blk.0"]

    given = ["Hello", BRIEF, [5, 6]]
    tokens = [engine.tokenize("Hello"), engine.tokenize(BRIEF), [5, 6]]
    for found, own in zip(engine.intermediates(given, "blk.0"), tokens, strict=True):
        np.testing.assert_array_equal(found["blk.0"], rows(own))
    np.testing.assert_array_equal(rows(BRIEF), rows(tokens[1]))
    np.testing.assert_array_equal(rows("Hello", system="Be brief."), rows(tokens[1]))
    assert len(engine.intermediates([BRIEF, HELLO], "blk.0")) == 2
