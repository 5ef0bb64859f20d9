"""Ollama's API, beside our other APIs, and with the requests that its clients' sources make."""

import json

import numpy as np
import pytest

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 6}
WARNING = "x-llamaloom-warning"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def lines(server, path="/api/chat", **body):
    response = server.post(path, **body)
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    parts = [json.loads(line) for line in response.text.split("\n")[:-1]]
    assert [part["done"] for part in parts] == [False] * (len(parts) - 1) + [True]
    return parts


def chat(server, messages=FRANCE, **body):
    return server.post("/api/chat", messages=messages, stream=False, **{"options": GREEDY} | body)


def test_chat_and_generate_give_the_answer_of_a_chat_completion(smollm_server):
    server, system = smollm_server, {"role": "system", "content": "Be brief."}
    asked = {"messages": [system, *FRANCE], "logprobs": True, "top_logprobs": 2}
    theirs = server.ok("/v1/chat/completions", **asked, temperature=0, max_tokens=6)
    [choice], ours = theirs["choices"], chat(server, **asked).json()
    assert ours["message"] == {"role": "assistant", "content": choice["message"]["content"]}
    assert (ours["model"], ours["done_reason"], ours["eval_count"]) == ("smol:latest", "length", 6)
    assert ours["prompt_eval_count"] == theirs["usage"]["prompt_tokens"]
    assert ours["total_duration"] >= ours["eval_duration"] > 0
    expected = [one["logprob"] for one in choice["logprobs"]["content"]]
    assert [one["logprob"] for one in ours["logprobs"]] == pytest.approx(expected, abs=1e-2)
    parts = lines(
        server, "/api/generate", prompt=FRANCE[0]["content"], system="Be brief.", options=GREEDY
    )
    assert "".join(part["response"] for part in parts) == ours["message"]["content"]
    assert parts[-1]["prompt_eval_count"] == ours["prompt_eval_count"]


def test_a_raw_prompt_is_continued(smollm_server):
    asked = {"prompt": "The capital of France is", "raw": True, "think": False, "stream": False}
    done = smollm_server.ok("/api/generate", **asked, options=GREEDY | {"stop": ["."]})
    assert (done["response"], done["done_reason"]) == (" Paris", "stop")


def test_format_constrains_the_answer(smollm_server):
    options = GREEDY | {"num_predict": 20}
    answer = chat(smollm_server, format=CITY, options=options).json()["message"]["content"]
    assert json.loads(answer) == {"city": "Paris"}
    assert chat(smollm_server, format="json").json()["message"]["content"].lstrip()[0] == "{"


def test_a_call_comes_in_one_piece_and_never_cut_off(smollm_server):
    asked = {
        "messages": FRANCE,
        "tools": [WEATHER],
        "options": GREEDY | {"num_predict": 40, "tool_choice": {"name": "weather"}},
    }
    *_, called, last = lines(smollm_server, **asked)
    [call] = called["message"]["tool_calls"]
    assert call["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Paris"}}
    asked["options"]["num_predict"] = last["eval_count"] - 5
    cut = chat(smollm_server, **asked).json()
    assert cut["done_reason"] == "length" and "tool_calls" not in cut["message"]


def test_a_history_with_calls_and_thinking_gives_the_prompt_of_openais_form(agent_server):
    function = {"name": "weather", "arguments": {"city": "Paris"}}
    said = {"role": "assistant", "tool_calls": [{"function": function}]}
    result = {"role": "tool", "content": "Snow"}
    ours = [*FRANCE, said | {"thinking": "I look."}, result | {"tool_name": "weather"}]
    theirs = [*FRANCE, said | {"reasoning_content": "I look."}, result]
    count = agent_server.ok("/v1/chat/completions/input_tokens", messages=theirs)["input_tokens"]
    assert chat(agent_server, ours).json()["prompt_eval_count"] == count


def test_think_turns_reasoning_on_and_off(thinking_server):
    options = {"choices": ["yes"], "reasoning_budget": 5, "seed": 1}
    parts = [
        one["message"]
        for one in lines(thinking_server, messages=FRANCE, think=True, options=options)
    ]
    assert "".join(one["content"] for one in parts) == "yes" and parts[0]["thinking"]
    plain = chat(thinking_server, think=False, options=options).json()["message"]
    assert plain == {"role": "assistant", "content": "yes"}
    assert "thinking" in thinking_server.ok("/api/show", model="any")["capabilities"]


def test_a_full_chat_loses_its_oldest_turns_and_says_so(thinking_server):
    system, old = {"role": "system", "content": "Hi"}, {"role": "user", "content": "word " * 600}
    messages = [system, old, {"role": "assistant", "content": "Yes"}, *FRANCE]
    cut, short = chat(thinking_server, messages), chat(thinking_server, [system, *FRANCE])
    assert cut.json()["prompt_eval_count"] == short.json()["prompt_eval_count"]
    assert "2 oldest messages" in cut.headers[WARNING] and WARNING not in short.headers
    for refused in chat(thinking_server, messages, truncate=False), chat(thinking_server, [old]):
        assert "exceeds the available context" in refused.json()["error"]


def test_home_assistants_request_works_and_what_has_no_effect_is_reported(agent_server):
    options = {"num_ctx": 8192, "num_gpu": 1, "num_predict": 1}
    response = chat(agent_server, tools=[WEATHER], keep_alive="-1s", think=False, options=options)
    assert response.status_code == 200
    assert "context holds 4096" in response.headers[WARNING]
    assert "ignored: num_gpu." in response.headers[WARNING]


def test_copilot_finds_what_it_needs(smollm_server):
    server = smollm_server
    assert [int(n) for n in server.get("/api/version").json()["version"].split(".")] >= [0, 6, 4]
    [listed] = server.get("/api/tags").json()["models"]
    assert (listed["model"], listed["details"]["parameter_size"]) == ("smol:latest", "134.52M")
    assert listed["details"]["quantization_level"] == "F16" and listed["size"] > 2 * 134e6
    shown = server.ok("/api/show", model=listed["model"])
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 2048
    assert shown["capabilities"] == ["completion", "tools"] and "im_start" in shown["template"]
    assert info["tokenizer.ggml.tokens"] is None
    [running] = server.get("/api/ps").json()["models"]
    assert (running["digest"], running["context_length"]) == (listed["digest"], 2048)


def test_verbose_shows_the_vocabulary(agent_server):
    info = agent_server.ok("/api/show", name="any", verbose=True)["model_info"]
    assert len(info["tokenizer.ggml.tokens"]) == len(info["tokenizer.ggml.token_type"]) == 512


def test_embeddings_are_those_of_openais_route(thinking_server):
    server, texts = thinking_server, ["a dog", "a cat"]
    expected = [one["embedding"] for one in server.ok("/v1/embeddings", input=texts)["data"]]
    np.testing.assert_allclose(
        server.ok("/api/embed", input=texts)["embeddings"], expected, atol=1e-3
    )
    raw = np.array(server.ok("/api/embeddings", prompt=texts[0])["embedding"])
    assert np.linalg.norm(raw) != pytest.approx(1)
    np.testing.assert_allclose(raw / np.linalg.norm(raw), expected[0], atol=1e-3)
    cut = server.post("/api/embed", input="word " * 600, dimensions=4, options={"num_ctx": 20})
    assert (cut.json()["prompt_eval_count"], len(cut.json()["embeddings"][0])) == (20, 4)
    assert "left out" in cut.headers[WARNING]
    assert server.post("/api/embed", input="word " * 600, truncate=False).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("chat", {"messages": FRANCE}, {"X-API-Key": "wrong"}, 401, "API Key"),
        ("chat", {"messages": FRANCE}, {"Origin": "https://example.com"}, 403, "--allowed-origin"),
        ("chat", {"messages": FRANCE, "keep_alive": "soon"}, {}, 400, "keep_alive"),
        ("chat", {"messages": FRANCE, "format": "yaml"}, {}, 400, "format"),
        ("chat", {"messages": FRANCE, "options": {"top_k": "a"}}, {}, 400, "top_k"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, {}, 400, "Jinja"),
        ("generate", {"prompt": "a", "context": [1]}, {}, 400, "/api/chat"),
        ("generate", {"prompt": "a", "system": "b", "raw": True}, {}, 400, "system"),
        ("generate", {"prompt": "a", "suffix": "b"}, {}, 400, "filling in"),
        ("embed", {"input": ["a"] * 2049}, {}, 400, "--max-inputs"),
        ("pull", {"model": "a/b"}, {}, 403, "--allow-pull"),
        ("create", {}, {}, 404, "--config"),
    ],
)
def test_a_refusal_has_ollamas_shape(agent_server, path, body, headers, status, cause):
    response = agent_server.post(f"/api/{path}", headers, **body)
    assert response.status_code == status
    assert list(response.json()) == ["error"] and cause in response.json()["error"]
