"""The clients of Ollama's, TEI's and Cohere's APIs, unchanged, on real models."""

import os
import socket
from typing import Literal
from unittest import mock

import pydantic
import pytest

from tests.checkpoints import save_bert
from tests.models import converted
from tests.server import serving
from tests.vision.pictures import noise, png

pytestmark = pytest.mark.clients
QUESTION = "What is the capital of France?"
FRANCE = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "num_predict": 40}
CALLING = GREEDY | {"tool_choice": {"name": "weather"}}
"""So small a model must be made to call."""


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def weather(city: str | int) -> str:
    """Get the weather.

    Args:
        city: The city's name.
    """
    return f"Snow in {city}"


@pytest.fixture(autouse=True)
def isolated(tmp_path):
    devices = [name for _, name in socket.if_nameindex()]
    assert devices == ["lo"], "These libraries may call their makers. Run `tox -e clients`."
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True):
        yield


@pytest.fixture(scope="module")
def server(smollm_f16, seeing, tmp_path_factory):
    folder, pair = tmp_path_factory.mktemp("models"), seeing("idefics3")
    (folder / "smol.gguf").symlink_to(smollm_f16)
    (folder / "seeing").mkdir()
    (folder / "seeing/model.gguf").symlink_to(pair.path)
    (folder / "seeing/mmproj.gguf").symlink_to(pair.mmproj)
    save_bert(
        source := tmp_path_factory.mktemp("bert"), "BertForSequenceClassification", num_labels=1
    )
    converted(source, folder / "ranker.gguf")
    with serving(
        "--models-dir", folder, "--api-key", "key", headers={"X-API-Key": "key"}
    ) as server:
        yield server


@pytest.fixture
def client(server, isolated):
    import ollama

    return ollama.Client(server.url, headers={"Authorization": "Bearer key"})


def test_ollama_chats_generates_and_embeds(client):
    whole = client.chat("smol", FRANCE, options=GREEDY, keep_alive="10m")
    parts = list(client.generate("smol", QUESTION, options=GREEDY, stream=True))
    assert "Paris" in whole.message.content == "".join(part.response for part in parts)
    assert parts[-1].done and parts[-1].eval_count == whole.eval_count
    shaped = client.chat("smol", FRANCE, format=Capital.model_json_schema(), options=GREEDY)
    assert Capital.model_validate_json(shaped.message.content).city == "Paris"
    assert [len(one) for one in client.embed("smol", ["a", "b"], dimensions=8).embeddings] == [8, 8]
    assert len(client.embeddings("smol", "a").embedding) == 576


def test_ollama_calls_a_function(client):
    asked = [{"role": "user", "content": "What is the weather in Paris?"}]
    said = client.chat("smol", asked, tools=[weather], options=CALLING).message
    [call] = said.tool_calls
    result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
    assert client.chat("smol", [*asked, said, result], options=GREEDY).done


def test_ollama_sends_images(client):
    image, options = png(noise(50, 40)), GREEDY | {"num_predict": 2}
    assert "vision" in client.show("seeing").capabilities
    chatted = client.chat("seeing", [FRANCE[0] | {"images": [image]}], options=options)
    seen = client.generate("seeing", QUESTION, images=[image], options=options)
    blind = client.generate("seeing", QUESTION, options=options)
    assert chatted.prompt_eval_count == seen.prompt_eval_count > blind.prompt_eval_count


def test_ollama_lists_models_and_reads_errors(client):
    import ollama

    listed = {one.model for one in client.list().models}
    assert listed == {"smol:latest", "seeing:latest", "ranker:latest"}
    assert client.show("smol:latest").modelinfo["general.architecture"] == "llama"
    assert client.generate("smol").done_reason == "load"
    assert "smol:latest" in [one.model for one in client.ps().models]
    with pytest.raises(ollama.ResponseError, match="Did you mean 'smol'") as refusal:
        client.chat("smoll", FRANCE)
    assert refusal.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="--allow-delete"):
        client.delete("smol")


def test_langchain(server):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    where = {"model": "smol", "base_url": server.url, "validate_model_on_init": True}
    where["client_kwargs"] = {"headers": {"Authorization": "Bearer key"}}
    chat = ChatOllama(**where, **GREEDY)
    answer = chat.invoke(QUESTION)
    assert "Paris" in answer.content == "".join(part.content for part in chat.stream(QUESTION))
    assert answer.usage_metadata["output_tokens"] > 0
    assert chat.with_structured_output(Capital).invoke(QUESTION) == Capital(city="Paris")
    called = chat.bind_tools([weather]).invoke("What is the weather in Paris?", options=CALLING)
    assert [(call["name"], list(call["args"])) for call in called.tool_calls] == [
        ("weather", ["city"])
    ]
    assert len(OllamaEmbeddings(**where).embed_query("a")) == 576


def test_cohere(server):
    import cohere

    asked = {"model": "ranker", "query": "fox?", "documents": ["the fox.", "a dog"]}
    results = cohere.ClientV2("key", base_url=server.url).rerank(**asked).results
    expected = server.ok("/v1/rerank", **asked, raw_scores=False)["results"]
    assert [one.index for one in results] == [one["index"] for one in expected]
    assert results[0].relevance_score == pytest.approx(expected[0]["relevance_score"])


def test_huggingface_hubs_client_of_tei(server, monkeypatch):
    from huggingface_hub import InferenceClient

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # It covers loopback.
    client = InferenceClient(f"{server.url}/embed", token="key")
    [vector] = client.feature_extraction("a dog", normalize=True, truncate=True)
    assert vector == pytest.approx(
        server.ok("/api/embed", input="a dog")["embeddings"][0], abs=1e-3
    )
