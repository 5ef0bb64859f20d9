"""llama-server's own routes."""

import gguf
import pytest

from tests.models import rewritten
from tests.server import serving

COUNTING = {"prompt": "One, two, three,", "n_predict": 8, "temperature": 0}


@pytest.fixture
def server(smollm_server):
    return smollm_server


def test_a_completion_is_the_engines_whole_or_streamed(server, smollm_engine):
    expected = smollm_engine.generate(COUNTING["prompt"], max_tokens=8, temperature=0)
    whole = server.ok("/completion", **COUNTING, return_tokens=True)
    assert (whole["content"], whole["tokens"], whole["stop_type"]) == (
        expected.text,
        expected.tokens,
        "limit",
    )
    *parts, last = server.events("/completion", **COUNTING, timings_per_token=True)
    assert "".join(part["content"] for part in parts) == expected.text
    assert all(part["timings"]["predicted_n"] and not part["stop"] for part in parts)
    assert (last["stop"], last["tokens_predicted"]) == (True, 8)
    stopped = server.ok("/completion", **COUNTING, stop=["five"])
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == (
        " four, ",
        "word",
        "five",
    )


def test_the_settings_of_an_answer_ask_for_it_again(server):
    asked = {"prompt": "Once", "n_predict": 12, "seed": 7, "temperature": 1.3, "typical_p": 0.9}
    asked |= {"logit_bias": [[" upon", False]], "dry_multiplier": 0.8, "min_keep": 2}
    first = server.ok("/completion", **asked)
    again = server.post("/completion", prompt="Once", **first["generation_settings"])
    assert again.json()["content"] == first["content"] and not first["content"].startswith(" upon")
    assert "x-llamaloom-warning" not in again.headers


def test_prompts_may_be_tokens_mixed_or_several(server):
    tokens = server.ok("/tokenize", content="One, two,")["tokens"]
    expected = server.ok("/completion", **COUNTING)["content"]
    mixed = COUNTING | {"prompt": [*tokens, " three,"]}
    assert server.ok(
        "/completion", **mixed, response_fields=["content", "timings/predicted_n"]
    ) == {
        "content": expected,
        "timings/predicted_n": 8,
    }
    several = server.ok("/completion", **COUNTING | {"prompt": [tokens, COUNTING["prompt"]]})
    assert [one["index"] for one in several] == [0, 1] and several[1]["content"] == expected


def test_probabilities_before_and_after_the_samplers(server):
    asked = {"prompt": "The", "n_predict": 2, "n_probs": 5, "top_k": 2, "min_p": 0, "top_p": 1}
    for entry in server.ok("/completion", **asked)["completion_probabilities"]:
        assert len(entry["top_logprobs"]) == 5 and entry["logprob"] < 0
    for entry in server.ok("/completion", **asked, post_sampling_probs=True)[
        "completion_probabilities"
    ]:
        assert sum(one["prob"] for one in entry["top_probs"]) == pytest.approx(1)
        assert len(entry["top_probs"]) == 2


def test_the_cache_can_be_left_unused_and_progress_shown(server):
    asked = {"prompt": "word " * 40, "n_predict": 1}
    server.ok("/completion", **asked)
    hits = server.metric("llamaloom:cache_hits_total")
    assert server.ok("/completion", **asked)["timings"]["prompt_n"] == 1
    first, *_, last = server.events(
        "/completion", **asked, cache_prompt=False, return_progress=True
    )
    assert last["timings"]["cache_n"] == 0 < first["prompt_progress"]["processed"]
    assert server.metric("llamaloom:cache_hits_total") == hits + 1


def test_metrics_count_tokens(server):
    names = "llamacpp:tokens_predicted_total", "llamaloom:time_to_first_token_seconds_count"
    before = [server.metric(name) for name in names]
    server.ok("/completion", **COUNTING)
    assert [server.metric(name) for name in names] == [before[0] + 8, before[1] + 1]
    assert (
        server.metric("llamacpp:requests_processing") == server.metric("llamaloom:pages_held") == 0
    )


def test_an_answer_ends_with_its_indented_lines(server):
    grammar = r'root ::= "a\n    b\n\n    c\n  d\n"'
    assert (
        server.ok("/completion", prompt="x", grammar=grammar, n_indent=4)["content"]
        == "a\n    b\n\n    c\n  "
    )
    assert (
        server.ok("/completion", prompt="x", grammar=grammar, t_max_predict_ms=1e-6)[
            "content"
        ].strip()
        == "a"
    )


def test_tokens_and_templates_are_those_of_transformers(server, smollm_folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    text, messages = "Grüße 🦙<|im_end|>", [{"role": "user", "content": "Hi"}]
    tokens = server.ok("/tokenize", content=text)["tokens"]
    assert tokens == tokenizer.encode(text)
    assert server.ok("/detokenize", tokens=tokens)["content"] == text
    assert 2 not in server.ok("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = [
        one["piece"] for one in server.ok("/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert server.ok("/apply-template", messages=messages)["prompt"] == expected
    assert server.get("/props").json()["chat_template"] == tokenizer.chat_template
    assert "vocabulary" in server.post("/detokenize", tokens=[10**6]).text


def test_infill_puts_the_parts_between_the_models_marks(server, small_file, tmp_path):
    refused = server.post("/infill", input_prefix="a", input_suffix="b").json()["error"]
    assert refused["type"] == "not_supported_error"
    spellings = gguf.GGUFReader(small_file).fields["tokenizer.ggml.tokens"].contents()
    spellings[-3:] = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    path = rewritten(small_file, tmp_path / "coder.gguf", keys={"tokenizer.ggml.tokens": spellings})
    with serving("-m", path, "-c", 256) as coder:
        asked = {"input_prefix": "a", "prompt": "b", "input_suffix": "c", "n_predict": 1}
        prompt = coder.ok("/infill", **asked, input_extra=[{"text": "d"}])["prompt"]
        assert (
            prompt.replace(" ", "")
            .replace("▁", "")
            .endswith("d<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>")
        )
        assert coder.ok("/infill", **asked | {"input_prefix": "a" * 999})["tokens_evaluated"] < 200
        assert coder.ok("/v1/completions", prompt="a", suffix="c", max_tokens=1)["choices"]


def test_a_slot_is_saved_erased_and_restored_after_a_restart(any_file, tmp_path):
    flags = "-m", any_file, "--slot-save-path", tmp_path, "-np", 2
    asked = {"prompt": list(range(10, 90)), "n_predict": 5, "temperature": 0, "ignore_eos": True}
    with serving(*flags) as server:
        said = server.ok("/completion", **asked, id_slot=1, return_tokens=True)["tokens"]
        idle, used = server.get("/slots").json()
        assert (idle["n_tokens"], used["is_processing"], used["params"]["n_predict"]) == (
            0,
            False,
            5,
        )
        assert (idle["n_decoded"], used["n_decoded"], used["n_prompt_tokens"]) == (0, 5, 80)
        assert used["next_token"] == [{"has_next_token": False, "n_remain": 0, "n_decoded": 5}]
        saved = server.ok("/slots/1?action=save", filename="chat.bin")
        assert saved["n_written"] == (tmp_path / "chat.bin").stat().st_size
        assert server.ok("/slots/1?action=erase")["n_erased"] == saved["n_saved"] >= 84
        assert server.metric("llamaloom:pages_cached") == 0
        assert "no slot 2" in server.post("/slots/2?action=erase").text
    with serving(*flags) as server:
        assert (
            server.ok("/slots/0?action=restore", filename="chat.bin")["n_restored"]
            == saved["n_saved"]
        )
        further = server.ok("/completion", **asked | {"prompt": asked["prompt"] + said + [7]})
        assert further["timings"]["cache_n"] >= 83
        (tmp_path / "bad.bin").write_bytes(b"nonsense")
        for name in "bad.bin", "absent.bin":
            response = server.post("/slots/0?action=restore", filename=name)
            assert response.status_code == 400 and str(tmp_path) not in response.text
