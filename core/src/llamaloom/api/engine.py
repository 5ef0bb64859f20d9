"""`Engine`: the native API."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, overload

import numpy as np

from ..config.chat import ChatOptions
from ..config.engine import EngineOptions
from ..config.file import MODEL_OPTIONS, read_config
from ..config.options import RequestOptions
from ..config.validation import check_keys, validate
from ..engine.model import LoadedModel
from ..engine.requests import pooling_request, state_transfer
from ..engine.requests.base import Floats, Request
from ..engine.requests.generation import GenerationRequest
from ..engine.requests.generation_params import Prompt
from ..engine.requests.pooling_request import Pooling, PoolingRequest
from ..engine.results import Completion, Score
from ..engine.state.format import State
from ..engine.state.prompt_cache import PromptCache
from ..errors import InputError
from ..hub import find_model
from ..memory import common_length
from .companions import with_companions
from .input_processor import (
    InputProcessor,
    Messages,
    Text,
    as_text,
    check_cache,
    listed,
    with_images,
)
from .model_spec import model_spec_of, with_environment
from .params import RequestDefaults, Settings, listed_images
from .stream import Stream

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Work(Generic[_T]):
    """A call's requests, and the function that reads its result once they have run."""

    requests: Sequence[Request]
    result: Callable[[], _T]


class Engine:
    """A model that any number of threads and tasks may use at once. Their requests run together.

    `model` is a GGUF file, a folder of safetensors, or a Hugging Face `owner/name[:QUANT]`. Further
    keywords are the fields of `config.engine.EngineOptions`. `cache` keeps prompts beyond the
    engine's own memory, and `chat_template` is Jinja or a format's name, in place of the model's.

    A method that is given a list of inputs returns a list of results, in order. Those whose names
    start with `a` are the same for asyncio, and cancelling their task cancels the request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        cache: PromptCache | None = None,
        chat_template: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        load = validate(EngineOptions, options)
        self._cache = check_cache(cache)
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"The model is {model!r:.40}. Give a path or a repository's name.")
        path = find_model(model, plugins=load.plugins, progress=progress)
        self._model = LoadedModel(path, with_companions(load, model, progress=progress))
        self._inputs = InputProcessor(self._model, RequestDefaults(template=chat_template))

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        model: str | None = None,
        *,
        sampling: Mapping[str, Any] | None = None,
        cache: PromptCache | None = None,
        progress: bool = False,
        **options: Any,
    ) -> "Engine":
        """A model of a TOML file: the one of this name, or the first.

        Its `sampling` and its options of chatting are the defaults of each request. Keywords are
        keys of its table. They override the LLAMA_ARG_* variables, which override the file.
        """
        check_keys(options, [name for one in MODEL_OPTIONS for name in one.model_fields])
        given = with_environment(options, sampling or {})
        spec = model_spec_of(read_config(path), model, *given, progress=progress)
        file, load = spec.fetch()
        engine = cls(file, cache=cache, **load.model_dump(exclude_unset=True))
        engine._inputs = InputProcessor(engine._model, spec.defaults)
        return engine

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer."""
        return self._model.runner.plan.context

    @property
    def intermediate_names(self) -> list[str]:
        return list(self._model.runner.plan.signature.shapes)

    @property
    def lora_adapters(self) -> list[tuple[str, float]]:
        """Each LoRA adapter's path, and its scale for requests that give no `lora`."""
        runner = self._model.runner
        return [
            (str(one.path), n)
            for one, n in zip(runner.definition.adapters, runner.scales, strict=True)
        ]

    def set_lora(self, lora: Any) -> None:
        """Set the default LoRA scales, as a request's `lora` gives them. Others are turned off."""
        self._model.runner.scales = self._model.scales(
            validate(RequestOptions, {"lora": lora}).lora or {}
        )

    @overload
    def generate(self, prompt: Text, *, n: None = None, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Text | Sequence[Text], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Text | Sequence[Text], **options: Any) -> Any:
        """Continue a text as it stands, to a `Completion`. With `n`, a list of that many for each.

        The options are the fields of `config.options.RequestOptions` and of the samplers, and
        `logits_processor` and `stopping_criteria`, which are functions of (input_ids, scores).
        `images` go where the text has the model's placeholders for them, or else before it.
        """
        return self._run(self._completions(prompt, options, chat=False))

    @overload
    def chat(self, messages: Messages | str, *, n: None = None, **options: Any) -> Completion: ...
    @overload
    def chat(
        self, messages: Messages | str | Sequence[Messages | str], **options: Any
    ) -> list[Completion]: ...
    def chat(self, messages: Messages | str | Sequence[Messages | str], **options: Any) -> Any:
        """Like `generate`, through the chat template. A lone text is the user's message.

        It also takes the fields of `config.chat.ChatOptions`, such as `tools`. A message's
        parts may be images, and `images` go before the text of the last message.
        """
        return self._run(self._completions(messages, options, chat=True))

    def stream(self, prompt: Text | Messages | Sequence[Text | Messages], **options: Any) -> Stream:
        """Start to continue texts or to answer lists of messages, and return at once."""
        if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes):
            prompt = list(prompt)  # type: ignore[assignment]
        first: Any = prompt
        while isinstance(first, list | tuple) and first:
            first = first[0]
        work = self._completions(prompt, options, chat=isinstance(first, Mapping), stream=True)
        return Stream(self._model.submit(work.requests))

    def embed(
        self,
        text: Text | Sequence[Text],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Any:
        """An embedding, or a matrix with one for each text. `pooling` is the model's, or the mean.

        With "none" a text has a row for each token, and several texts give a list of matrices.
        `truncate` cuts each text where sentence-transformers does, or else at the context.
        """
        return self._run(self._embeddings(text, pooling, normalize, truncate))

    def rerank(self, query: str, documents: str | Sequence[str], *, truncate: bool = False) -> Any:
        """Each document's score, as the classifier's logit. Higher is more relevant.

        A Qwen3 reranker gives a row for each document: the probabilities of "yes" and "no".
        """
        return self._run(self._ranks(query, documents, truncate))

    @overload
    def score(self, text: Text, *, context: str = "") -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Sequence[Text], *, context: str = "") -> list[Score]: ...
    def score(self, text: Text | Sequence[Text], *, context: str = "") -> Any:
        """How likely the model finds a text after `context`, as a `Score`.

        With no context and no BOS, nothing predicts the first token, and the sum leaves it out.
        """
        return self._run(self._scores(text, context))

    def intermediates(self, text: Text, names: str | Sequence[str]) -> dict[str, Floats]:
        """A row for each token, of each of some `intermediate_names`. "blk.3" is that layer's."""
        names = tuple(dict.fromkeys(listed(names)[0]))
        for name in names:
            self._model.require(name)
        tokens = self._inputs.text_prompt(text).tokens
        self._model.check_length(tokens, what="The text")
        self._model.run([request := PoolingRequest(tokens, range(len(tokens)), names)])
        return dict(zip(names, request.results, strict=True))

    @overload
    async def agenerate(self, prompt: Text, *, n: None = None, **options: Any) -> Completion: ...
    @overload
    async def agenerate(
        self, prompt: Text | Sequence[Text], **options: Any
    ) -> list[Completion]: ...
    async def agenerate(self, prompt: Text | Sequence[Text], **options: Any) -> Any:
        return await self._arun(lambda: self._completions(prompt, options, chat=False))

    @overload
    async def achat(
        self, messages: Messages | str, *, n: None = None, **options: Any
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Messages | str | Sequence[Messages | str], **options: Any
    ) -> list[Completion]: ...
    async def achat(
        self, messages: Messages | str | Sequence[Messages | str], **options: Any
    ) -> Any:
        return await self._arun(lambda: self._completions(messages, options, chat=True))

    async def aembed(
        self,
        text: Text | Sequence[Text],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Any:
        return await self._arun(lambda: self._embeddings(text, pooling, normalize, truncate))

    async def arerank(
        self, query: str, documents: str | Sequence[str], *, truncate: bool = False
    ) -> Any:
        return await self._arun(lambda: self._ranks(query, documents, truncate))

    @overload
    async def ascore(self, text: Text, *, context: str = "") -> Score: ...  # type: ignore[overload-overlap]
    @overload
    async def ascore(self, text: Sequence[Text], *, context: str = "") -> list[Score]: ...
    async def ascore(self, text: Text | Sequence[Text], *, context: str = "") -> Any:
        return await self._arun(lambda: self._scores(text, context))

    def tokenize(self, text: str | Messages, **options: Any) -> list[int]:
        """The tokens that `generate` would start from, or for messages those that `chat` would.

        A text that comes with chat options is a user's message.
        """
        return self._prompt(text, [], options, chat=not isinstance(text, str | bytes)).tokens

    def detokenize(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._model.decode(tokens, special=special).decode(errors="replace")

    def save_state(self, text: Text | Messages, *, images: Any = None, **options: Any) -> State:
        """A prompt's KV cache, as a state. Tokens that are not cached are prefilled first.

        The prompt is the one of `generate`, or with messages or chat options that of `chat`.
        """
        chat = isinstance(text, Sequence) and any(isinstance(one, Mapping) for one in text[:1])
        prompt = self._prompt(text, listed_images(images), options, chat=chat)
        return state_transfer.save_state(self._model, prompt.tokens, prompt.image_spans)

    def load_state(self, state: State | str | os.PathLike[str]) -> list[int]:
        """Return the tokens of a state or state file. Prompts that start alike now reuse it.

        A part of an image is -1.
        """
        if isinstance(state, str | os.PathLike):
            state = State.load(state)
        tokens = state_transfer.load_state(self._model, state).tokens
        return [token if token < self._model.vocab_size else -1 for token in tokens]

    def close(self) -> None:
        """Free the model now. Requests that have not ended fail."""
        self._model.close()

    def _prompt(self, text: Any, images: list[Any], options: Settings, *, chat: bool) -> Prompt:
        inputs = self._inputs
        given = {name: value for name, value in options.items() if value is not None}
        if chat or given:
            chatting = validate(ChatOptions, {**inputs.defaults.chatting, **given})
            return inputs.chat_prompt(with_images(text, images), chatting)
        return inputs.image_prompt(text, images) if images else inputs.text_prompt(text)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: _Work[_T]) -> _T:
        self._model.run(work.requests)
        return work.result()

    async def _arun(self, prepare: Callable[[], _Work[_T]]) -> _T:
        import asyncio

        work = await asyncio.to_thread(prepare)  # Tokenizing would hold up the loop.
        await self._model.arun(work.requests)
        return work.result()

    def _completions(
        self, given: Any, options: Settings, *, chat: bool, stream: bool = False
    ) -> _Work[Completion | list[Completion]]:
        self._model.require("logits")
        inputs, single = listed(given, chat=chat)
        params = self._inputs.params(options, chat=chat)
        prompts = [self._inputs.prompt(one, params) for one in inputs]
        requests = self._inputs.generations(prompts, params, stream=stream, cache=self._cache)
        if single and "n" not in params.given:
            return _Work(requests, lambda: requests[0].completion)
        return _Work(requests, lambda: [request.completion for request in requests])

    def _embeddings(
        self, given: Any, pooling: Pooling | None, normalize: bool, truncate: bool
    ) -> _Work[Floats | list[Floats]]:
        (texts, single), pooling = listed(given), self._inputs.pooling(pooling)
        requests = self._inputs.embeddings(texts, pooling, normalize=normalize, truncate=truncate)
        if single:
            return _Work(requests, lambda: requests[0].results[0])
        if pooling == "none":
            return _Work(requests, lambda: [request.results[0] for request in requests])
        return _Work(requests, lambda: self._stack(requests, pooling))

    def _ranks(self, query: str, documents: Any, truncate: bool) -> _Work[Floats | float]:
        texts, single = listed(documents)
        requests = self._inputs.rankings(query, texts, truncate=truncate)

        def result() -> Any:
            scores = self._stack(requests, "rank")
            scores = scores[:, 0] if scores.shape[1] == 1 else scores
            return scores[0].tolist() if single else scores

        return _Work(requests, result)

    def _stack(self, requests: Sequence[PoolingRequest], pooling: Pooling) -> Floats:
        shape = len(requests), pooling_request.result_width(self._model, pooling)
        return np.array([request.results[0] for request in requests], np.float32).reshape(shape)

    def _scores(self, given: Any, context: str) -> _Work[Score | list[Score]]:
        model, (texts, single) = self._model, listed(given)
        inputs = InputProcessor(model, RequestDefaults())  # Nothing is sampled or constrained.
        before = model.encode(context := as_text(context), special=True)
        prompts = []
        for text in texts:
            if isinstance(text, str | bytes):
                prompt = inputs.text_prompt(context + as_text(text))
            else:
                prompt = Prompt((before if context else []) + model.checked(text))
            prompts.append(replace(prompt, given=common_length(before, prompt.tokens)))
        params = inputs.params({"max_tokens": 0, "prompt_logprobs": 0})
        requests = inputs.generations(prompts, params)
        return _Work(
            requests, lambda: _score(requests[0]) if single else list(map(_score, requests))
        )


def _score(request: GenerationRequest) -> Score:
    tokens = request.completion.prompt_logprobs or []
    return Score(sum(token.logprob or 0.0 for token in tokens), tokens)
