"""Published models against transformers."""

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.testing.reference import row_errors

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
    ("name", "quant", "cache"),
    [
        ("allenai/OLMo-2-0425-1B-Instruct", "BF16", "f16"),
        ("HuggingFaceTB/SmolLM3-3B", "BF16", "f16"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "F32", "f32"),  # Rounding swaps experts.
    ],
)
def test_a_chats_tokens_and_logits(name, quant, cache):
    """These are too large to generate with in transformers, so it reads our answer."""
    import torch
    import transformers as t

    messages = [{"role": "user", "content": "What is 17 + 25? Réponds en français, s'il te plaît."}]
    prompt = t.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with Engine(f"{name}:{quant}", n_ctx=512, cache_type_k=cache, cache_type_v=cache) as engine:
        answer = engine.chat(messages, temperature=0, max_tokens=12)
        tokens = prompt + answer.tokens
        ours = engine.intermediates(tokens, "logits")["logits"]
    with torch.no_grad():
        model = t.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        theirs = model(torch.tensor([tokens])).logits[0].numpy()
    assert answer.usage.prompt_tokens == len(prompt)
    assert theirs[len(prompt) - 1 : -1].argmax(1).tolist() == answer.tokens
    assert row_errors(ours, theirs).max() < 0.01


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


def test_t5s_encoder_alone(tmp_path):
    """In Flan-T5, ggml's F16 table for GELU alone puts one of these tokens 1.3% off."""
    import torch
    import transformers as t

    name, text = "google-t5/t5-small", TASK * 12  # Longer than the farthest bucket.
    tokenizer, model = t.AutoTokenizer.from_pretrained(name), t.T5EncoderModel.from_pretrained(name)
    for part in tokenizer, model:
        part.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy()
    with Engine(f"{tmp_path}:F32") as engine:
        [found] = engine.embed([text], pooling="none", normalize=False)
    assert row_errors(found, expected).max() < 0.01


def test_embedding_gemma_2():
    """Its checkpoint has towers for images and sound too, which are left out."""
    import torch
    import transformers as t

    name = "google/embeddinggemma-2"
    texts = ["The house is small.", "Das Haus ist klein, aber schön!", "这个房子很小。", TASK * 40]
    tokenizer = t.AutoTokenizer.from_pretrained(name)
    model = t.AutoModel.from_pretrained(
        name, dtype="float32", vision_config=None, audio_config=None
    )
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in texts]
    expected = torch.nn.functional.normalize(torch.cat([one.mean(1) for one in states])).numpy()
    with Engine(f"{name}:BF16", n_ctx=1024, mmproj_auto=False) as engine:
        assert row_errors(engine.embed(texts), expected).max() < 0.01
