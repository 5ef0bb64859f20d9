"""Texts are embedded and ranked as sentence-transformers does it."""

import json
import random

import numpy as np
import pytest

from llamaloom import Engine, Llama, llama_cpp
from llamaloom.engine.requests.embedding_inputs import InputEncoder
from llamaloom.errors import ContextOverflowError, ConversionError, InputError, ModelFileError
from tests.checkpoints import relative_error, save_bert, save_checkpoint
from tests.conftest import MINILM
from tests.convert.helpers import edit_json
from tests.models import converted
from tests.pipeline import results
from tests.tokenizers_.helpers import awkward_texts

START = "The committee discussed the budget for the new harbour and its cranes. " * 20
LONG = START + "Parrots eat ripe mangoes. " * 30
# Marks that join the character before them, which normalizers treat in different ways.
JOINING = ["e\u0301", "\u304b\u3099", "\u1100\u1161", "\u0915\u093c", "\ufe0f", "\U0001f1e9"]


def random_texts(count, extra):
    """Short ones, and after them a tenth as many that are long."""
    texts, generator = awkward_texts(count, extra=extra), random.Random(0)
    return texts + ["".join(generator.sample(texts, 20)) for _ in range(count // 10)]


def reference_for(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu")


def save_modules(folder, *, module=None, model=None, pooling=None):
    """The files that make a checkpoint of 64 values a model of sentence-transformers."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": "mean"}
        | (pooling or {}),
        "sentence_bert_config.json": module or {},
        "config_sentence_transformers.json": model or {},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    "name", [MINILM, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_real_models_give_sentence_transformers_vectors_for_any_text(name):
    reference = reference_for(name)
    texts = random_texts(300, [*reference.tokenizer.all_special_tokens, *JOINING])
    with Engine(f"{name}:F16") as engine:
        encoder = InputEncoder(engine._model, truncate=True)
        for text in texts:
            expected = reference.preprocess([text])["input_ids"][0].tolist()
            assert encoder.single(text).tokens == expected, ascii(text)
        some = [LONG, *texts[:6], *texts[-2:]]
        vectors = reference.encode(some, normalize_embeddings=True)
        assert (engine.embed(some, truncate=True) * vectors).sum(1).min() > 0.9999


def test_only_truncate_cuts_a_text(minilm, tmp_path):
    texts = [LONG, "[CLS] cats [SEP] dogs"]
    with Engine(minilm) as engine:
        cut, whole = engine.embed(texts, truncate=True), engine.embed(texts)
        assert cut[0] @ engine.embed(START, truncate=True) > 0.9999
        assert whole[0] @ engine.embed(engine.tokenize(LONG)) > 0.9999 > 0.9 > whole[0] @ cut[0]
        assert whole[1] @ engine.embed([101, 101, 8870, 102, 6077, 102]) > 0.9999
        with pytest.raises(ContextOverflowError, match=r"holds 512.*truncate"):
            engine.embed(LONG * 2)
    with Llama(str(minilm), verbose=False) as model:
        assert model.embed(texts, truncate=True) == pytest.approx(cut, abs=1e-4)
    step = "[[steps]]\nname = 'v'\nuses = 'embed'\ntruncate = true"
    records = results(tmp_path, step, [{"text": text} for text in texts], minilm)
    assert [record["v"] for record in records] == pytest.approx(cut, abs=1e-4)


def test_the_drop_in_cuts_at_the_context_as_llama_cpp_python_does(minilm):
    with Engine(minilm) as engine, llama_cpp.Llama(str(minilm), verbose=False) as model:
        assert model.embed(LONG, normalize=True) @ engine.embed(LONG) > 0.9999


PROMPTS = {"prompts": {"query": "the fox? ", "other": "x"}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("files", "tokenizer"),
    [
        ({"module": {"max_seq_length": 11}}, {"model_max_length": 30}),
        ({}, {"model_max_length": 12, "truncation_side": "left"}),
        ({"module": {"do_lower_case": True}}, {"do_lower_case": False}),
        ({"model": PROMPTS | {"truncate_dim": 24}}, {}),
        ({"model": PROMPTS, "pooling": {"include_prompt": False}}, {}),
    ],
)
def test_each_setting_of_a_checkpoint_is_kept(tmp_path, files, tokenizer):
    save_bert(tmp_path)
    save_modules(tmp_path, **files)
    edit_json(tmp_path / "tokenizer_config.json", **tokenizer)
    normalizer = json.loads((tmp_path / "tokenizer.json").read_text())["normalizer"]
    lowercase = tokenizer.get("do_lower_case", True)
    edit_json(tmp_path / "tokenizer.json", normalizer=normalizer | {"lowercase": lowercase})
    texts = random_texts(30, ["[SEP]", "[sep]", "[MASK]", "THE Fox "])
    expected = reference_for(tmp_path).encode(texts)
    with Engine(converted(tmp_path, tmp_path / "m.gguf")) as engine:
        assert relative_error(engine.embed(texts, truncate=True, normalize=False), expected) < 0.005


def save_templated(folder, content):
    save_checkpoint(folder, "qwen3")
    method = {"method": "forward", "method_output_name": "last_hidden_state"}
    module = {
        "modality_config": {"text": method, "message": method | {"format": "flat"}},
        "module_output_name": "token_embeddings",
        "max_seq_length": 48,
    }
    save_modules(folder, module=module, model=PROMPTS, pooling={"pooling_mode": "lasttoken"})
    edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    template = "{% for m in messages %}{{ m.role }}: {{ CONTENT }}{{ eos_token }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template.replace("CONTENT", content))


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_text_goes_into_the_chat_template_if_the_checkpoint_says_so(tmp_path, content):
    save_templated(tmp_path, content)
    texts = random_texts(20, ["{text}"])
    expected = reference_for(tmp_path).encode(texts)
    with Engine(converted(tmp_path, tmp_path / "m.gguf")) as engine:
        assert relative_error(engine.embed(texts, truncate=True, normalize=False), expected) < 0.005


@pytest.mark.parametrize("templated", [False, True])
def test_named_prompts_and_dimensions_are_sentence_transformers(tmp_path, templated):
    if templated:
        save_templated(tmp_path, "m.content")
    else:
        save_bert(tmp_path)
        model = PROMPTS | {"truncate_dim": 24}
        save_modules(tmp_path, model=model, pooling={"include_prompt": False})
    texts, reference = ["the fox", "a b c"], reference_for(tmp_path)
    with Engine(converted(tmp_path, tmp_path / "m.gguf")) as engine:
        for name, size in ("other", 8), ("document", 40), ("query", None), (None, 64):
            expected = reference.encode(
                texts, prompt_name=name, truncate_dim=size, normalize_embeddings=True
            )
            found = engine.embed(texts, prompt_name=name, dimensions=size)
            assert relative_error(found, expected) < 0.005
        for text, options, cause in [
            ("a", {"prompt_name": "passage"}, "query, document, other"),
            ([5], {"prompt_name": "query"}, "token ids"),
            ("a", {"dimensions": 65}, "from 1 to 64"),
            ("a", {"dimensions": 0}, "from 1 to 64"),
        ]:
            with pytest.raises(InputError, match=cause):
                engine.embed(text, **options)


def test_a_file_without_named_prompts_refuses_a_name(tiny_file):
    with Engine(tiny_file) as engine, pytest.raises(InputError, match="no named prompts"):
        engine.embed("a", prompt_name="query")


@pytest.mark.parametrize(
    ("content", "cause"), [("m.content | upper", "rewrites the texts"), ("1 / 0", "be rendered")]
)
def test_a_template_that_cannot_be_kept_is_refused(tmp_path, content, cause):
    save_templated(tmp_path, content)
    with pytest.raises(ConversionError, match=cause):
        Engine(tmp_path)


def test_invalid_settings_are_refused_by_name(tmp_path, minilm):
    save_bert(tmp_path)
    save_modules(tmp_path, module={"max_seq_length": -3})
    with pytest.raises(ConversionError, match="max_seq_length"):
        Engine(tmp_path)
    overrides = {"general.sentence_transformers.truncation_side": "middle"}
    with (
        Engine(minilm, kv_overrides=overrides) as engine,
        pytest.raises(ModelFileError, match="truncation_side"),
    ):
        engine.embed("a")


@pytest.mark.parametrize("tokenizer", [{"model_max_length": 20}, {"truncation_side": "left"}])
def test_pairs_are_cut_as_a_cross_encoder_cuts_them(tmp_path, tokenizer):
    import torch
    from sentence_transformers import CrossEncoder

    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    edit_json(tmp_path / "tokenizer_config.json", **tokenizer)
    reference = CrossEncoder(str(tmp_path), device="cpu", activation_fn=torch.nn.Identity())
    generator, words = random.Random(0), [*"abcdefg", "[SEP]"]
    texts = [" ".join(generator.choices(words, k=size)) for size in (0, 3, 8, 9, 17, 31, 63, 80)]
    with Engine(converted(tmp_path, tmp_path / "m.gguf")) as engine:
        for query in texts:
            expected = reference.predict([(query, text) for text in texts])
            assert engine.rerank(query, texts, truncate=True) == pytest.approx(expected, abs=0.005)
        with pytest.raises(ContextOverflowError, match=r"index 6 .* truncate"):
            engine.rerank("a", texts)


def test_a_language_model_embeds_a_control_tokens_spelling_as_text(tiny_file):
    with Engine(tiny_file) as engine:
        spelled = engine._model.encode("a<|im_end|>")
        assert len(spelled) > len(engine.tokenize("a<|im_end|>"))
        assert np.allclose(engine.embed("a<|im_end|>"), engine.embed(spelled), atol=1e-4)
