import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamaloom import Llama
from llamaloom.errors import ContextOverflowError, InputError, UnsupportedError
from tests.checkpoints import relative_error
from tests.models import force, logits_of, random_tokens

STORY = "Once upon a time, there was a little girl who"


@pytest.fixture(scope="module")
def smollm(smollm_f16):
    with Llama(smollm_f16, verbose=False) as model:
        yield model


@pytest.fixture
def tiny(tiny_file):
    with Llama(tiny_file, n_ctx=64, n_batch=16, verbose=False) as model:
        yield model


def text(response):
    return response["choices"][0]["text"]


def test_a_completion_has_openais_shape_and_exact_counts(smollm):
    response = smollm.create_completion("The capital of France is", max_tokens=2, temperature=0)
    assert response["object"] == "text_completion"
    assert response["choices"] == [
        {"text": " Paris.", "index": 0, "logprobs": None, "finish_reason": "length"}
    ]
    assert response["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


def test_a_stream_gives_the_same_text_and_then_its_reason(smollm):
    whole = text(smollm(STORY, seed=3, echo=True))
    chunks = list(smollm(STORY, seed=3, echo=True, stream=True))
    assert "".join(map(text, chunks)) == whole != STORY
    assert whole.startswith(STORY)
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]


def test_seeded_runs_repeat_and_unseeded_ones_differ(smollm):
    assert text(smollm(STORY, seed=1)) == text(smollm(STORY, seed=1)) != text(smollm(STORY, seed=2))
    assert text(smollm(STORY, temperature=1.5)) != text(smollm(STORY, temperature=1.5))


def test_the_models_seed_repeats_a_whole_series(tiny):
    def series():
        tiny.set_seed(5)
        return [text(tiny("fox")) for _ in range(3)]

    first = series()
    assert first == series()
    assert len(set(first)) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_cut_through_tokens_and_characters_arrive_whole(tiny, stream):
    said = force(tiny.tokenize("🦙 left hand side"))
    response = tiny("a", max_tokens=30, stop="ft han", logits_processor=said, stream=stream)
    chunks = list(response) if stream else [response]
    assert "".join(map(text, chunks)) == "🦙 le"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_an_end_token_ends_the_answer(tiny):
    response = tiny("a", logits_processor=force([*tiny.tokenize("b"), tiny.token_eos]))
    assert (text(response), response["choices"][0]["finish_reason"]) == ("b", "stop")


def test_with_no_limit_the_answer_fills_the_context(tiny):
    response = tiny([5] * 10, max_tokens=None, logits_processor=force([40] * 100))
    assert response["usage"]["total_tokens"] == tiny.n_ctx == 64


def test_a_prompt_that_shares_a_start_with_the_last_one_gets_its_own_logits(tiny, tiny_file):
    first = random_tokens(40)
    for prompt in (first, first, first[:20], first[:18] + random_tokens(30, seed=1), [7]):
        seen = []
        tiny(prompt, max_tokens=1, stopping_criteria=lambda _, row, seen=seen: seen.append(row))
        assert relative_error(seen[0], logits_of(tiny_file, prompt)[-1]) < 0.005


def test_threads_and_interleaved_streams_each_get_their_own_answer(smollm):
    prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Italy")]
    alone = [text(smollm(prompt, max_tokens=3, temperature=0)) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda p: text(smollm(p, max_tokens=3, temperature=0)), prompts)) == alone
        )
    streams = [smollm(prompt, max_tokens=3, temperature=0, stream=True) for prompt in prompts]
    turns = list(zip(*streams, strict=True))
    assert ["".join(text(turn[n]) for turn in turns) for n in range(3)] == alone


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompt": [5] * 100}, ContextOverflowError, "100 tokens, but the context holds 64"),
        ({"prompt": [5, 320]}, InputError, "token id 320 at index 1"),
        ({"prompt": []}, InputError, "empty"),
        ({"prompt": None}, InputError, "The prompt is None"),
        ({"top_p": 7}, InputError, "top_p is 7"),
        ({"top_q": 1}, InputError, "top_q"),
        ({"max_tokens": "many"}, InputError, "max_tokens is 'many'"),
        ({"grammar": "root"}, InputError, "line 1, column 1"),
        ({"logprobs": -1}, InputError, "logprobs is -1"),
        ({"logit_bias": {"999": 1}}, InputError, "names the token 999"),
        ({"logits_processor": lambda *_: [1.0]}, InputError, "each of the 320 tokens"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_works(tiny, arguments, error, message):
    before = text(tiny("fox", temperature=0))
    with pytest.raises(error, match=message):
        tiny.create_completion(**{"prompt": "dog"} | arguments)
    assert text(tiny("fox", temperature=0)) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_type": 2}, r"attention_type=2 .* 1 \(non-causal\)"),
        ({"f16_kv": False}, "pass type_k=0"),
        ({"n_cxt": 5}, "n_cxt is not an option"),
        ({"n_ctx": -5}, "n_ctx is -5"),
        ({"rope_scaling_type": 3}, "rope_scaling_type=3"),
    ],
)
def test_no_load_argument_is_ignored(tiny_file, arguments, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        Llama(tiny_file, **arguments)


def test_a_vocabulary_alone_tokenizes_but_does_not_run(corpus):
    model = Llama(corpus / "vocabs" / "ggml-vocab-llama-spm.gguf", vocab_only=True)
    assert model.tokenize("Hello world") == model.tokenize(b"Hello world") == [1, 15043, 3186]
    assert (model.n_ctx, model.n_embd) == (512, 4096)
    assert model.detokenize([1, 15043, 3186]) == "Hello world"
    assert model.detokenize(np.array([15043]), decode=False) == b"Hello"
    with pytest.raises(InputError, match="token id 32000"):
        model.detokenize([32000])
    with pytest.raises(InputError, match="vocab_only"):
        model("Hello")


def test_a_folder_of_safetensors_loads_quietly(tiny_folder, capfd):
    with Llama(tiny_folder, verbose=False) as model:
        assert (model.n_vocab, model.n_embd) == (320, 64)
        model("fox")
    assert capfd.readouterr() == ("", "")


def test_a_closed_model_says_so(tiny):
    tiny.close()
    with pytest.raises(InputError, match="closed"):
        tiny("fox")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("end", [Llama.close, lambda model: None], ids=["closed", "dropped"])
def test_threads_and_files_are_given_back(tiny_file, end):
    def in_use():
        gc.collect()
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    before = in_use()
    for _ in range(50):
        model = Llama(tiny_file, n_threads=2, verbose=False)
        model("fox", max_tokens=2)
        end(model)
    del model
    for thread in threading.enumerate():
        if thread.name == "llamaloom":
            thread.join()
    assert in_use() <= before + 1  # A joined thread can linger in /proc for a moment.


def test_loading_imports_one_architecture_and_no_heavy_library(tiny_file):
    script = "import sys, llamaloom; m = llamaloom.Llama(sys.argv[1]); m('a'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_file], text=True).split()
    assert [m for m in modules if m.startswith("llamaloom_architectures.")] == [
        "llamaloom_architectures.llama"
    ]
    assert not {"torch", "transformers", "huggingface_hub", "gguf", "pycparser"} & set(modules)


def test_tokens_may_come_from_an_iterator_but_not_from_nothing(tiny_file):
    with Llama(tiny_file, verbose=False) as model:
        assert model.detokenize(iter(model.tokenize("The fox"))) == "The fox"
        with pytest.raises(InputError, match="Expected token ids"):
            model.detokenize(None)
        with pytest.raises(InputError, match="Expected a function"):
            model("The fox", logits_processor=5)
