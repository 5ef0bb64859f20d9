"""Each API's stop strings end the answer, and not the reasoning."""

ASKED = {
    "messages": [{"role": "user", "content": "Go."}],
    "max_tokens": 99,
    "choices": ["yes⁂no"],
    "min_tokens": 9,
    "seed": 1,
}


def test_openai(thinking_server):
    def ask(*stop):
        body = thinking_server.ok("/v1/chat/completions", **ASKED, reasoning_budget=5, stop=stop)
        return body["choices"][0]["message"]

    thought = ask()["reasoning_content"]
    stopped = ask(thought, "⁂")
    assert thought and (stopped["reasoning_content"], stopped["content"]) == (thought, "yes")


def test_anthropic(thinking_server):
    def ask(*stop):
        thinking = {"type": "enabled", "budget_tokens": 5}
        return thinking_server.ok("/v1/messages", **ASKED, thinking=thinking, stop_sequences=stop)

    thought = ask()["content"][0]["thinking"]
    stopped = ask(thought, "⁂")
    assert (stopped["content"][0]["thinking"], stopped["content"][1]["text"]) == (thought, "yes")
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "⁂")
