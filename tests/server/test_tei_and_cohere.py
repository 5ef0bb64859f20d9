"""TEI's /embed and Cohere's /v2/rerank, beside transformers."""

import numpy as np
import pytest
import torch

from tests.checkpoints import save_bert
from tests.models import converted
from tests.server import serving

TEXTS = ["the fox.", "a dog", "the quick fox"]


@pytest.fixture(scope="module")
def berts(tmp_path_factory):
    """A server with a reranker and an embedding model, and both in transformers."""
    folder, models = tmp_path_factory.mktemp("berts"), {}
    for name, kind in ("ranker", "BertForSequenceClassification"), ("words", "BertModel"):
        source = tmp_path_factory.mktemp(name)
        models[name] = save_bert(source, kind, num_labels=1)
        converted(source, folder / f"{name}.gguf")

    def run(name, *texts):
        model, tokenizer = models[name]
        with torch.no_grad():
            return model(**tokenizer(*texts, return_tensors="pt"))

    with serving("--models-dir", folder, "--max-inputs", 3) as server:
        yield server, run


def test_teis_embed_gives_transformers_vectors(berts):
    server, run = berts
    means = np.array([run("words", text).last_hidden_state[0].mean(0) for text in TEXTS])
    np.testing.assert_allclose(server.ok("/embed", inputs=TEXTS, normalize=False), means, atol=1e-2)
    [cut] = server.ok("/embed", inputs=TEXTS[0], dimensions=8)
    np.testing.assert_allclose(cut, means[0, :8] / np.linalg.norm(means[0, :8]), atol=1e-2)


def test_teis_prompt_name_must_be_one_of_the_models(berts):
    refusal = berts[0].post("/embed", inputs="a dog", prompt_name="other")
    assert refusal.status_code == 400 and "prompt_name is 'other'" in refusal.json()["error"]


def test_teis_embed_cuts_only_on_request(berts):
    server, _ = berts
    text = "dog " * 600 + "fox " * 600
    refusal = server.post("/embed", inputs=text).json()
    assert "context" in refusal["error"] and refusal["error_type"] == "Validation"
    for side, word in ("Right", "dog "), ("Left", "fox "):
        cut = server.ok("/embed", inputs=text, truncate=True, truncation_direction=side)
        assert cut == server.ok("/embed", inputs=word * 600, truncate=True)


def test_coheres_rerank_gives_probabilities_best_first(berts):
    server, run = berts
    scores = [run("ranker", "fox?", text).logits.sigmoid().item() for text in TEXTS]
    results = server.ok("/v2/rerank", query="fox?", documents=TEXTS, top_n=2)["results"]
    assert [one["index"] for one in results] == np.argsort(scores)[:0:-1].tolist()
    assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=1e-3)


def test_coheres_rerank_cuts_documents_and_has_our_limits(berts):
    server, _ = berts

    def results(document, **more):
        return server.ok("/v2/rerank", query="fox?", documents=[document], **more)["results"]

    assert results("the quick fox", max_tokens_per_doc=1) == results("the")
    assert results("dog " * 600) == results("dog " * 700)
    refusal = server.post("/v2/rerank", query="fox?", documents=TEXTS * 2)
    assert refusal.status_code == 400 and "--max-inputs" in refusal.json()["message"]
