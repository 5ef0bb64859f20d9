"""What `Llama` has beyond a plain completion."""

import base64
import itertools

import numpy as np
import pytest

import llamaloom
from llamaloom import Llama
from llamaloom.errors import ContextOverflowError, InputError
from tests.checkpoints import save_checkpoint
from tests.convert.tokenizer_files import save_sentencepiece
from tests.models import converted, force, logits_of, rewritten

PROMPT = "Café 🦙 the quick fox"


@pytest.fixture
def tiny(tiny_file):
    with Llama(tiny_file, n_ctx=128, verbose=False) as model:
        yield model


@pytest.fixture(scope="module")
def file_with_bos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    save_checkpoint(folder, vocab_size=512, bos_token_id=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    save_sentencepiece(folder)
    return converted(folder, folder / "model.gguf")


def prompt_of(call, *arguments, **options):
    seen = []
    call(*arguments, max_tokens=1, logits_processor=lambda i, x: seen.append(i) or x, **options)
    return seen[0].tolist()


@pytest.mark.parametrize("file", ["tiny_file", "file_with_bos"])
@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_line_up_with_tokens_and_characters(request, file, stream):
    path = request.getfixturevalue(file)
    with Llama(path, n_batch=4, verbose=False) as model:
        said = model.tokenize("é🦙 dog", add_bos=False)
        tokens = model.tokenize(PROMPT) + said
        options = {"max_tokens": len(said), "logits_processor": force(said), "stream": stream}
        response = model(PROMPT, echo=True, logprobs=3, **options)
        choices = [chunk["choices"][0] for chunk in (response if stream else [response])]
    text = "".join(choice["text"] for choice in choices)
    parts = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    ours = {key: [value for part in parts for value in part[key]] for key in parts[0]}
    assert "".join(ours["tokens"]) == text and text.startswith(PROMPT) and text.endswith("é🦙 dog")
    assert ours["text_offset"] == [0, *itertools.accumulate(map(len, ours["tokens"][:-1]))]
    logits = logits_of(path, tokens)[:-1].astype(np.float64)
    logits -= np.logaddexp.reduce(logits, 1, keepdims=True)
    assert ours["token_logprobs"][0] is ours["top_logprobs"][0] is None
    expected = logits[range(len(logits)), tokens[1:]]
    assert ours["token_logprobs"][1:] == pytest.approx(expected, abs=0.02)
    best = [max(top.values()) for top in ours["top_logprobs"][1:]]
    assert best == pytest.approx(logits.max(1), abs=0.02)


def test_a_bias_and_a_processor_work_together(tiny):
    a, b = tiny.tokenize("a")[0], tiny.tokenize("b")[0]

    def favour_b(_, scores):
        scores[b] += 60
        return scores

    def answer(bias):
        return tiny("x", max_tokens=3, logit_bias=bias, logits_processor=favour_b)["choices"][0]

    assert answer({str(a): 30})["text"] == "bbb"
    assert answer({a: 30, b: -np.inf})["text"] == "aaa"


def test_the_lists_of_callbacks_and_a_least_length(tiny):
    least = llamaloom.LogitsProcessorList([llamaloom.MinTokensLogitsProcessor(5, tiny.token_eos)])
    for prompt in ("fox", "the lazy dog"):
        response = tiny(prompt, logit_bias={tiny.token_eos: 99, 0: -99}, logits_processor=least)
        assert response["usage"]["completion_tokens"] == 5
    both = tiny("a", n=2, logit_bias={tiny.token_eos: 99, 0: -99}, logits_processor=least)
    assert both["usage"]["completion_tokens"] == 10
    enough = llamaloom.StoppingCriteriaList([lambda ids, _: len(ids) == 4])
    assert len(list(tiny.generate([5], stopping_criteria=enough))) == 3


def test_eval_sample_and_generate_agree_with_the_logits(tiny, tiny_file):
    tokens = [5, 6, 7]
    for _ in range(6):
        tokens.append(int(logits_of(tiny_file, tokens)[-1].argmax()))
    with pytest.raises(InputError, match="Call eval first"):
        tiny.sample()
    tiny.eval(tokens[:2])
    tiny.eval(tokens[2:3])
    assert tiny.sample(temp=0) == tokens[3]
    assert next(tiny.generate(tokens[3:4], temp=0, reset=False)) == tokens[4]
    generator = tiny.generate(tokens[:3], temp=0)
    assert [next(generator), generator.send(tokens[4:6])] == [tokens[3], tokens[6]]
    with pytest.raises(ContextOverflowError, match="129 tokens, but the context holds 128"):
        list(tiny.generate([5] * 120))


@pytest.mark.parametrize("spm_infill", [False, True])
def test_a_suffix_is_filled_up_to_where_the_model_can(tiny, tiny_file, tmp_path, spm_infill):
    assert tiny("a", suffix="!", max_tokens=1, logit_bias={40: 99})["choices"][0]["text"][1:] == "!"
    keys = {
        f"tokenizer.ggml.fim_{r}_token_id": 315 + n for n, r in enumerate(["pre", "suf", "mid"])
    }
    path = rewritten(tiny_file, tmp_path / "model.gguf", keys=keys)
    before, after = [315, *tiny.tokenize("The")], [316, *tiny.tokenize(" fox")]
    with Llama(path, spm_infill=spm_infill, verbose=False) as model:
        expected = [*(after + before if spm_infill else before + after), 317]
        assert prompt_of(model, "The", suffix=" fox") == expected


def test_a_chat_has_openais_shapes(tiny):
    messages = [{"role": "user", "content": [{"type": "text", "text": "fox"}], "name": None}]
    options = {"max_tokens": 6, "seed": 1, "logprobs": True, "top_logprobs": 2, "tools": []}
    whole = tiny.create_chat_completion(messages, **options)
    chunks = [
        c["choices"][0] for c in tiny.create_chat_completion(messages, stream=True, **options)
    ]
    [choice] = whole["choices"]
    assert (whole["object"], whole["usage"]["completion_tokens"]) == ("chat.completion", 6)
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2] * 6
    assert (chunks[0]["delta"], chunks[-1]["finish_reason"]) == ({"role": "assistant"}, "length")
    assert "".join(c["delta"].get("content", "") for c in chunks) == choice["message"]["content"]
    with pytest.raises(InputError, match=r"tools\[0\]"):
        tiny.create_chat_completion(messages, tools=[{"type": "function"}])
    tiny.chat_handler = lambda llama, messages, **_: (llama, messages)
    assert tiny.create_chat_completion(messages) == (tiny, messages)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n",
        ),
        ("llama-2", "<|endoftext|>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]"),
        ("mistral-instruct", "<|endoftext|>[INST] S\n\nU [/INST]"),
        ("zephyr", "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\n"),
    ],
)
def test_a_named_format_replaces_the_models_template(tiny, name, expected):
    tiny.chat_format = name
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    assert (
        tiny.detokenize(prompt_of(tiny.create_chat_completion, messages), special=True) == expected
    )


def test_embeddings_have_openais_shapes(minilm):
    with Llama(minilm, embedding=True, verbose=False) as model:
        vector = model.embed("Hello")
        assert (len(vector), np.linalg.norm(vector)) == (model.n_embd, pytest.approx(1))
        assert np.linalg.norm(model.embed("Hello", normalize=False)) > 2
        response = model.create_embedding(["Hi there", "Hello"], encoding_format="base64")
        decoded = np.frombuffer(base64.b64decode(response["data"][1]["embedding"]), "<f4")
        assert decoded == pytest.approx(vector, abs=1e-3)
        assert response["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
        assert model.create_embedding([])["data"] == []
        with pytest.raises(InputError, match="cannot generate"):
            model("Hello")


def test_the_other_arguments_and_properties(tiny_file):
    idle = {"offload_kqv": False, "op_offload": False, "swa_full": True, "f16_kv": True}
    with Llama(tiny_file, numa=True, pooling_type=0, verbose=False, **idle) as model:
        assert np.shape(model.embed("The fox")) == (3, 64)
        assert model.detokenize([model.token_nl]) == "\n"
        assert model.tokenizer.decode(model.tokenizer.encode(PROMPT)) == PROMPT


def test_a_stream_that_is_left_leaves_the_context_where_its_reader_was(tiny):
    chunks = tiny([5, 6], max_tokens=50, logit_bias={67: 99}, stream=True)
    assert [next(chunks)["choices"][0]["text"] for _ in range(3)] == ["a"] * 3
    chunks.close()
    assert tiny.save_state().input_ids.tolist() == [5, 6, 67, 67]
