"""Frameworks that were written for llama-cpp-python, unchanged."""

import re
import sys
from typing import Literal

import numpy as np
import pydantic
import pytest

from llamaloom import llama_cpp

pytestmark = pytest.mark.clients

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module", autouse=True)
def installed():
    llama_cpp.install()
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "llama_cpp"]:
        del sys.modules[name]


def test_langchains_llm(smollm_f16):
    from langchain_community.llms import LlamaCpp

    for streaming in True, False:
        options = {"temperature": 0, "max_tokens": 2, "streaming": streaming}
        llm = LlamaCpp(model_path=str(smollm_f16), **options)
        assert llm.invoke("The capital of France is") == " Paris."
    assert "".join(llm.stream("The capital of France is")) == " Paris."
    assert llm.get_num_tokens("The capital of France is") == 5


def test_langchains_chat_model(smollm_f16):
    from langchain_community.chat_models import ChatLlamaCpp

    for streaming in True, False:
        options = {"temperature": 0, "max_tokens": 9, "streaming": streaming}
        chat = ChatLlamaCpp(model_path=str(smollm_f16), **options)
        assert "Paris" in chat.invoke(QUESTION).content
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(QUESTION))


def test_langchains_embeddings(minilm):
    from langchain_community.embeddings import LlamaCppEmbeddings

    embeddings = LlamaCppEmbeddings(model_path=str(minilm))
    documents = embeddings.embed_documents(["Dogs bark.", "Paris is in France."])
    assert np.argmax(np.dot(documents, embeddings.embed_query(QUESTION))) == 1


def test_llamaindex(smollm_f16):
    from llama_index.llms.llama_cpp import LlamaCPP

    llm = LlamaCPP(model_path=str(smollm_f16), temperature=0, max_new_tokens=2, context_window=300)
    assert llm.metadata.context_window == 300
    assert llm.complete("The capital of France is", formatted=True).text == " Paris."
    assert (
        list(llm.stream_complete("The capital of France is", formatted=True))[-1].text == " Paris."
    )


def test_haystack(smollm_f16):
    from haystack.dataclasses import ChatMessage
    from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

    options = {"temperature": 0, "max_tokens": 9}
    generator = LlamaCppChatGenerator(model=str(smollm_f16), generation_kwargs=options)
    generator.warm_up()
    chunks = []
    for callback in None, chunks.append:
        [reply] = generator.run([ChatMessage.from_user(QUESTION)], streaming_callback=callback)[
            "replies"
        ]
        assert "Paris" in reply.text
    assert "".join(chunk.content for chunk in chunks) == reply.text


def test_openais_types_accept_a_chat(smollm_f16):
    model = llama_cpp.Llama(smollm_f16, verbose=False)
    ask = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 9, "temperature": 0}
    whole = model.create_chat_completion_openai_v1(**ask, logprobs=True, top_logprobs=2)
    chunks = model.create_chat_completion_openai_v1(**ask, stream=True)
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )


class Capital(pydantic.BaseModel, extra="forbid"):
    city: Literal["Berlin", "Paris", "Rome"]
    in_europe: bool


@pytest.mark.parametrize("backend", ["outlines_core", "llguidance"])
def test_outlines(smollm_f16, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLINES_CACHE_DIR", str(tmp_path))
    import outlines

    with llama_cpp.Llama(smollm_f16, verbose=False) as llama:
        model = outlines.from_llamacpp(llama)
        options = {"backend": backend, "temperature": 0, "max_tokens": 40}
        assert Capital.model_validate_json(model(QUESTION, Capital, **options)).city == "Paris"
        year = outlines.types.Regex(r"In 1[0-9]{3}\.")
        text = "".join(model.stream("When did the French Revolution begin?", year, **options))
        assert re.fullmatch(year.pattern, text)
        assert model(QUESTION, Literal["Berlin", "Paris"], **options) == "Paris"


def test_guidance(smollm_f16):
    import guidance

    model = guidance.models.LlamaCpp(str(smollm_f16), echo=False)
    cities = guidance.select(["Berlin", "Paris", "Rome"], name="city")
    for country, city in ("France", "Paris"), ("Italy", "Rome"):
        assert (model + f"The capital of {country} is " + cities)["city"] == city
    counted = model + "1, 2, 3, " + guidance.gen("next", regex=r"\d+", temperature=0)
    assert counted["next"] == "4"
    with guidance.user():
        model += QUESTION
    with guidance.assistant():
        model += guidance.json("answer", schema=Capital, temperature=0, max_tokens=40)
    assert Capital.model_validate_json(model["answer"]).city == "Paris"
