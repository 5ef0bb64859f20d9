"""A call in a chat's history gives the same prompt, however a client has spelled it."""

import json
import random

import pytest
from pydantic import BaseModel

from llamaloom.chat.call_spelling import respell_calls
from llamaloom.chat.messages import read_messages, read_tools


class Todo(BaseModel):
    title: str
    done: bool
    after: "Todo | None" = None


class Span(BaseModel):
    start: int
    end: float


class Plan(BaseModel):
    path: str
    todos: list[Todo | Span]
    spans: dict[str, Span]
    limit: int


def spelled(arguments, tool=Plan):
    call = {"function": {"name": "Plan", "arguments": arguments}}
    messages = read_messages([{"role": "assistant", "tool_calls": [call]}])
    respell_calls(messages, read_tools([tool]))
    return json.dumps(messages[0]["tool_calls"][0]["function"]["arguments"])


def scrambled(value, numbers):
    if isinstance(value, dict):
        keys = numbers.sample(list(value), len(value))
        return {key: scrambled(value[key], numbers) for key in keys}
    if isinstance(value, list):
        return [scrambled(item, numbers) for item in value]
    return float(value) if type(value) is int and numbers.random() < 0.5 else value


@pytest.mark.parametrize("seed", range(20))
def test_every_spelling_becomes_the_one_that_pydantic_writes(seed):
    numbers, span = random.Random(seed), Span(start=1, end=2.5)
    todo = Todo(title="café", done=True, after=Todo(title='"b"', done=False))
    plan = Plan(path="a", todos=[todo, span], spans={"x": span}, limit=seed).model_dump()
    given = scrambled(plan, numbers)
    text = json.dumps(given, indent=numbers.choice([None, 2]), ensure_ascii=seed % 2 == 0)
    assert spelled(given) == spelled(text) == json.dumps(plan)


def test_what_the_schema_does_not_order_stays_as_it_was():
    given = {"z": {"b": 1e300, "a": 0.5}, "y": "1.0", "limit": 2**60 + 1}
    assert spelled(given) == json.dumps({"limit": 2**60 + 1, "z": given["z"], "y": "1.0"})
    assert spelled(given, {"name": "other"}) == json.dumps(given)


@pytest.mark.parametrize(
    "inner",
    [{"$ref": "#/properties/a"}, {"$ref": 5}, {"anyOf": [{"$ref": "#/properties/a"}] * 99}, True],
)
def test_odd_schemas_change_nothing(inner):
    tool = {"name": "Plan", "parameters": {"properties": {"a": inner}}}
    given = {"a": [{"c": 1, "b": 2}]}
    assert spelled(given, tool) == json.dumps(given)


def test_a_large_schema_is_not_walked_again_for_each_value():
    class Counted(dict):
        walks = 0

        def __iter__(self):
            self.walks += 1
            return super().__iter__()

    properties = Counted.fromkeys("abc", True)
    schema = {"properties": {"rows": {"items": {"properties": properties}}}}
    function = {"name": "f", "arguments": {"rows": [{"c": 1, "a": 2}] * 50}}
    messages = [{"tool_calls": [{"function": function}]}]
    respell_calls(messages, {"f": {"function": {"parameters": schema}}})
    assert [list(row) for row in function["arguments"]["rows"]] == [["a", "c"]] * 50
    assert properties.walks == 1
