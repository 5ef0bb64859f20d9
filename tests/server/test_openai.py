"""OpenAI's routes, through OpenAI's own client."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.checkpoints import reference_logits, save_bert
from tests.models import converted
from tests.server import serving

# The client calls the classic completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str = pydantic.Field(max_length=20)


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(smollm_server):
    with client_of(smollm_server) as client:
        yield client


def test_a_chat_gets_the_engines_answer(client, smollm_engine):
    expected = smollm_engine.chat(FRANCE, temperature=0, max_tokens=20)
    raw = client.chat.completions.with_raw_response.create(
        model="gpt-4o", messages=FRANCE, temperature=0, max_completion_tokens=20
    )
    answer = ChatCompletion.model_validate_json(raw.text)
    assert answer.choices[0].message.content == expected.text and "Paris" in expected.text
    assert (answer.model, answer.choices[0].finish_reason) == ("smol", expected.finish_reason)
    assert answer.usage.total_tokens == expected.usage.prompt_tokens + len(expected.tokens)
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve("smol").owned_by == "llamaloom"


def test_a_stream_of_several_answers_is_the_whole_in_parts(client):
    asked = {"model": "", "messages": FRANCE, "n": 3, "seed": 4, "temperature": 1.5}
    asked |= {"max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) > 1
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (
            other.message.content,
            other.finish_reason,
        )
        assert "".join(entry.token for entry in one.logprobs.content) == one.message.content
        assert [e.token for e in one.logprobs.content] == [e.token for e in other.logprobs.content]
        assert all(len(entry.top_logprobs) == 2 for entry in one.logprobs.content)
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert joined.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_tool_is_called_and_its_result_taken(client):
    asked = {"model": "", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}
    forced = asked | {"tool_choice": {"type": "function", "function": {"name": "Weather"}}}
    [choice] = client.chat.completions.parse(messages=WEATHER, **forced).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    with client.chat.completions.stream(messages=WEATHER, **forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    final = client.chat.completions.create(
        messages=[*WEATHER, choice.message, result], tool_choice="none", max_tokens=5, **asked
    )
    assert final.choices[0].message.content


def test_an_answer_follows_its_format(client):
    chat = client.chat.completions.parse(
        model="", messages=WEATHER, response_format=Weather, seed=0
    )
    assert chat.choices[0].message.parsed.city
    assert client.responses.parse(model="", input="Paris?", text_format=Weather).output_parsed.city


def test_reasoning_has_a_place_of_its_own(thinking_server):
    more = {"reasoning_budget": 5, "choices": ["yes"], "min_tokens": 9, "seed": 1}
    with client_of(thinking_server) as client:
        asked = {"model": "", "messages": FRANCE, "extra_body": more}
        message = client.chat.completions.create(**asked).choices[0].message
        assert message.content == "yes" and message.reasoning_content
        usage = client.chat.completions.create(**asked).usage
        assert 0 < usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens
        deltas = [c.choices[0].delta for c in client.chat.completions.create(**asked, stream=True)]
        thought = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        assert thought == message.reasoning_content
        with client.responses.stream(model="", input=FRANCE, extra_body=more) as stream:
            response = stream.get_final_response()
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert (response.output[0].content[0].text, response.output_text) == (thought, "yes")
        again = client.responses.create(
            model="", input=[*FRANCE, *response.output, *FRANCE], extra_body=more
        )
        assert again.usage.input_tokens > 2 * response.usage.input_tokens


def test_echo_scores_a_text_as_transformers_does(client, smollm_folder):
    import transformers

    text = "The capital of France is Paris."
    tokens = transformers.AutoTokenizer.from_pretrained(smollm_folder).encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype="float32")
    logits = reference_logits(model, tokens)
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[
        range(len(tokens) - 1), tokens[1:]
    ]
    # As lm-evaluation-harness asks, and reads.
    scoring = {"model": "", "echo": True, "logprobs": 1, "temperature": 0}
    for choice in client.completions.create(
        prompt=[tokens, tokens], max_tokens=1, **scoring
    ).choices:
        assert choice.text.startswith(text) and choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:-1], expected, atol=0.05)
    [choice] = client.completions.create(prompt=text, max_tokens=0, **scoring).choices
    scored = choice.logprobs
    assert choice.text == text == "".join(scored.tokens)
    assert all(map(text.startswith, scored.tokens, scored.text_offset))


def test_an_echo_ends_with_one_entry_more_even_if_the_model_says_nothing(client):
    asked = {"model": "", "prompt": [5, 6, 7], "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = client.completions.create(**asked, logit_bias={"2": 100}).choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", 4)


def test_completions_of_several_prompts_stream(client):
    asked = {"model": "", "prompt": ["One, two,", "A, B,"], "n": 2, "max_tokens": 9}
    asked |= {"temperature": 0, "stop": ["five"], "echo": True}
    whole, texts = client.completions.create(**asked), [""] * 4
    for part in client.completions.create(**asked, stream=True):
        texts[part.choices[0].index] += part.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert texts[0] == texts[1] == "One, two, three, four, " and texts[2].startswith("A, B, C")


def test_responses_whole_and_streamed(client):
    asked = {"model": "", "input": FRANCE, "instructions": "Be brief.", "temperature": 0}
    raw = client.responses.with_raw_response.create(**asked, max_output_tokens=20)
    whole = Response.model_validate_json(raw.text)
    with client.responses.stream(**asked, max_output_tokens=20) as stream:
        events = list(stream)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text and "Paris" in whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"
    cut = client.responses.create(**asked, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_call_functions(client):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    asked = {"model": "", "tools": [tool], "temperature": 0}
    choice = {"type": "function", "name": "weather"}
    with client.responses.stream(input=WEATHER, tool_choice=choice, **asked) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    history = [*WEATHER, call, result]
    assert client.responses.create(
        input=history, tool_choice="none", max_output_tokens=5, **asked
    ).output_text


def test_embeddings_are_those_of_sentence_transformers(minilm):
    from sentence_transformers import SentenceTransformer

    from tests.conftest import MINILM

    texts = ["A cat sits on the mat.", "Zwölf Boxkämpfer"]
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    with serving("-m", minilm, "--embeddings") as server, client_of(server) as client:
        packed = client.embeddings.create(model="", input=texts)  # It asks for base64.
        plain = client.embeddings.create(model="", input=texts, encoding_format="float")
        assert [one.embedding for one in packed.data] == [one.embedding for one in plain.data]
        np.testing.assert_allclose([one.embedding for one in plain.data], expected, atol=2e-3)
        [short] = client.embeddings.create(model="", input=texts[0], dimensions=8).data
        np.testing.assert_allclose(
            short.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-2
        )
        [native] = server.ok("/embedding", content=texts[0])
        np.testing.assert_allclose(native["embedding"], expected[:1], atol=2e-3)
        with pytest.raises(openai.BadRequestError, match="context"):
            client.embeddings.create(model="", input="word " * 600)
        assert server.ok("/v1/embeddings", input="word " * 600, truncate=True)["data"]
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="", messages=FRANCE)


def test_rerank_gives_transformers_scores(tmp_path):
    import torch

    model, tokenizer = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    documents = ["the fox.", "a dog", "the quick fox"]
    with torch.no_grad():
        scores = [
            model(**tokenizer("fox?", one, return_tensors="pt")).logits.item() for one in documents
        ]
    with serving("-m", converted(tmp_path, tmp_path / "ranker.gguf"), "--rerank") as server:
        results = server.ok("/v1/rerank", query="fox?", documents=documents, top_n=2)["results"]
        assert [one["index"] for one in results] == np.argsort(scores)[:0:-1].tolist()
        assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=1e-2)
        best = server.ok("/rerank", query="fox?", texts=documents, return_text=True)[0]
        assert best["text"] == documents[np.argmax(scores)]


def test_what_has_no_effect_is_reported_and_what_cannot_be_done_refused(client):
    create = client.chat.completions.with_raw_response.create
    asked = {"model": "", "messages": FRANCE, "max_tokens": 1}
    assert "x-llamaloom-warning" not in create(**asked, user="me", store=False).headers
    warning = create(**asked, store=True, extra_body={"a\r\nb: c": 1}).headers[
        "x-llamaloom-warning"
    ]
    assert "store" in warning and r"a\r\nb: c" in warning
    assert (
        "do_sample"
        in create(**asked, extra_body={"do_sample": False}).headers["x-llamaloom-warning"]
    )
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for change, said in [
        ({"modalities": ["audio"]}, "modalities"),
        ({"messages": [{"role": "user", "content": image}]}, "without an image encoder"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "context holds 2048"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "messages"),
    ]:
        with pytest.raises(openai.BadRequestError, match=said):
            create(**asked | change)


def test_errors_have_openais_codes_and_name_their_parameter(client):
    asked = {"model": "", "messages": FRANCE}
    for change, code, param in [
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, "context_length_exceeded", None),
        ({"top_logprobs": -1}, None, "top_logprobs"),
        ({"moderation": {"model": "any"}}, "unsupported_parameter", "moderation"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**asked | change)
        error = ErrorObject.model_validate(caught.value.body)
        assert (error.code, error.param) == (code, param) and caught.value.request_id


def test_every_part_of_a_stream_is_valid_by_the_clients_types(smollm_server):
    asked = {"messages": FRANCE, "max_tokens": 3, "logprobs": True, "service_tier": "auto"}
    *parts, last = smollm_server.events(
        "/v1/chat/completions", **asked, stream_options={"include_usage": True}
    )
    assert all(part["usage"] is None for part in parts) and last["choices"] == []
    assert {ChatCompletionChunk.model_validate(p).service_tier for p in [*parts, last]} == {
        "default"
    }

    tools = [{"type": "function", "name": "f", "parameters": Weather.model_json_schema()}]
    asked = {"input": WEATHER, "temperature": 0, "max_output_tokens": 2, "top_logprobs": 1}
    called = {"tools": tools, "tool_choice": "required", "max_output_tokens": 40}
    read = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    for more, status in ({}, "incomplete"), (called, "completed"):
        *_, done, end = map(read, smollm_server.events("/v1/responses", **asked | more))
        assert done.item == end.response.output[-1]
        assert done.item.status == end.response.status == status
        assert (end.response.completed_at is None) == (status == "incomplete")


def test_the_old_functions_get_the_old_form(client):
    function = {"name": "weather", "parameters": Weather.model_json_schema()}
    asked = {"model": "", "messages": WEATHER, "temperature": 0, "functions": [function]}
    asked["function_call"] = {"name": "weather"}
    [choice] = client.chat.completions.create(**asked).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    parts = [part.choices[0] for part in client.chat.completions.create(**asked, stream=True)]
    calls = [part.delta.function_call for part in parts if part.delta.function_call]
    assert "".join(call.arguments for call in calls) == choice.message.function_call.arguments
    assert parts[-1].finish_reason == "function_call"


def test_allowed_tools_narrow_the_choice(client):
    tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "zebra")]
    asked = {"model": "", "temperature": 0, "parallel_tool_calls": False}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    chat = client.chat.completions.create(
        messages=WEATHER, tools=tools, tool_choice=choice, **asked
    )
    assert [call.function.name for call in chat.choices[0].message.tool_calls] == ["zebra"]
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    choice = {"type": "allowed_tools", "mode": "required", "tools": flat[1:]}
    response = client.responses.create(input=WEATHER, tools=flat, tool_choice=choice, **asked)
    assert [item.name for item in response.output] == ["zebra"]


def test_best_of_keeps_the_likeliest_answers(client):
    asked = {"model": "", "prompt": ["Once", "The"], "max_tokens": 3, "seed": 2, "temperature": 1.5}
    every = client.completions.create(**asked, n=4, logprobs=0)
    best = client.completions.create(**asked, n=2, best_of=4)
    expected = [
        choice.text
        for group in (every.choices[:4], every.choices[4:])
        for choice in sorted(group, key=lambda c: -np.mean(c.logprobs.token_logprobs))[:2]
    ]
    assert [(c.index, c.text, c.logprobs) for c in best.choices] == [
        (index, text, None) for index, text in enumerate(expected)
    ]
    assert best.usage.total_tokens == every.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="best_of"):
        client.completions.create(**asked, best_of=2, stream=True)
    assert client.completions.create(model="", prompt=None, max_tokens=1).usage.prompt_tokens == 1


def test_tokens_are_counted_and_old_turns_truncated(client, smollm_server):
    def count(items, **more):
        counting = client.responses.input_tokens
        return counting.count(model="", input=items, instructions="Be brief.", **more).input_tokens

    def turn(part):
        return [
            {"role": "user", "content": "word " * 300},
            {"role": "assistant", "content": [part]},
        ]

    said = turn({"type": "output_text", "text": "No."})
    assert count(turn({"type": "refusal", "refusal": "No."}) + FRANCE) == count(said + FRANCE)
    assert count(said * 4 + FRANCE) < 2048 * 3 / 4 < count(said * 5 + FRANCE)
    assert count(said * 9 + FRANCE, truncation="auto") == count(said * 4 + FRANCE)
    assert count(said + FRANCE, truncation="auto") == count(said + FRANCE)
    chat = client.chat.completions.create(model="", messages=FRANCE, max_tokens=1)
    counted = smollm_server.ok("/v1/chat/completions/input_tokens", messages=FRANCE, stream=True)
    assert counted["input_tokens"] == chat.usage.prompt_tokens
