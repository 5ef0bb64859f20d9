"""Published models against transformers."""

import numpy as np
import pytest

from llamaloom import Engine

pytestmark = pytest.mark.weights

STORY, TASK = (
    "The history of the city begins with",
    "translate English to German: The house is small, but I like it.",
)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai-community/gpt2", STORY),
        ("distilbert/distilgpt2", STORY),
        ("EleutherAI/pythia-70m", STORY),
        ("google-t5/t5-small", TASK),
        ("google/flan-t5-small", TASK),
    ],
)
def test_greedy_text(name, prompt):
    import transformers as t

    kind = t.AutoModelForSeq2SeqLM if "t5" in name else t.AutoModelForCausalLM
    tokenizer, model = (
        t.AutoTokenizer.from_pretrained(name),
        kind.from_pretrained(name, dtype="float32"),
    )
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=40)[0]
    expected = tokenizer.decode(
        tokens[1 if "t5" in name else inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    with Engine(f"{name}:F32") as engine:
        assert (
            engine.generate(prompt, temperature=0, max_tokens=40).text.strip() == expected.strip()
        )


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_embeddings(name):
    from sentence_transformers import SentenceTransformer

    texts = ["The house is small.", "Das Haus ist klein, aber schön!", "这个房子很小。"]
    texts.append("The quick brown fox jumps over the lazy dog. " * 10)
    reference = SentenceTransformer(name)
    reference.max_seq_length = 512  # It would cut the last text.
    expected = reference.encode(texts, normalize_embeddings=True)
    with Engine(f"{name}:F16") as engine:
        assert np.linalg.norm(engine.embed(texts, pooling="mean") - expected, axis=1).max() < 0.01
