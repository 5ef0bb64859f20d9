"""`Engine`: the native API."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

from typing_extensions import Unpack

from ..config.engine import EngineOptions
from ..config.file import MODEL_OPTIONS, read_config
from ..config.options import RequestOptions
from ..config.validation import check_keys, validate
from ..engine.model import LoadedModel
from ..engine.requests import state_transfer
from ..engine.requests.base import Floats
from ..engine.requests.pooling_request import Pooling
from ..engine.results import Completion, Score
from ..engine.state.format import State
from ..engine.state.prompt_cache import PromptCache
from ..errors import InputError
from ..hub import find_model
from . import calls, tool_loop
from .companions import with_companions
from .input_processor import InputProcessor, Messages, Text, check_cache
from .keywords import ChatKeywords, ConfigKeywords, EngineKeywords, GenerateKeywords, PromptKeywords
from .model_spec import model_spec_of, with_environment
from .params import RequestDefaults, Settings, listed_images
from .stream import Stream
from .tool_loop import ToolRun

_T = TypeVar("_T")
_Chat = Messages | str
_Chats = _Chat | Sequence[_Chat]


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
        **options: Unpack[EngineKeywords],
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
        **options: Unpack[ConfigKeywords],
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
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Text, *, n: None = None, **options: Unpack[GenerateKeywords]
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Text | Sequence[Text],
        *,
        n: int | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> list[Completion]: ...
    def generate(self, prompt: Text | Sequence[Text], **options: Any) -> Any:
        """Continue a text as it stands, to a `Completion`. With `n`, a list of that many for each.

        The options are the fields of `config.options.RequestOptions` and of the samplers, and
        `logits_processor` and `stopping_criteria`, which are functions of (input_ids, scores).
        `images` go where the text has the model's placeholders for them, or else before it.
        """
        return self._run(self._completions(prompt, options, chat=False))

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: _Chat,
        *,
        n: None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatKeywords],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: _Chats,
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatKeywords],
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: _Chats,
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[ChatKeywords],
    ) -> Stream: ...
    def chat(self, messages: _Chats, *, stream: bool = False, **options: Any) -> Any:
        """Like `generate`, through the chat template. A lone text is the user's message.

        It also takes `system`, and the fields of `config.chat.ChatOptions`, such as `tools`. A
        message's parts may be images, and `images` go before the text of the last message.
        With `stream` it returns a `Stream` at once.
        """
        call = self._completions(messages, options, chat=True, stream=stream)
        return Stream(self._model.submit(call.requests)) if stream else self._run(call)

    def stream(
        self,
        prompt: Text | Messages | Sequence[Text | Messages],
        *,
        n: int | None = None,
        **options: Unpack[ChatKeywords],
    ) -> Stream:
        """Start to continue texts or to answer lists of messages, and return at once."""
        prompt, chat = calls.find_messages(prompt)
        call = self._completions(prompt, {**options, "n": n}, chat=chat, stream=True)
        return Stream(self._model.submit(call.requests))

    def run_tools(
        self, messages: _Chat, *, max_rounds: int = 8, **options: Unpack[ChatKeywords]
    ) -> ToolRun:
        """Chat, and run the functions in `tools` that the model calls, until it answers.

        After `max_rounds` replies with calls, it must answer without tools.
        """
        return tool_loop.run(tool_loop.tool_loop(self.chat, messages, options, max_rounds))

    def embed(
        self,
        text: Text | Sequence[Text],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Any:
        """An embedding, or a matrix with one for each text. `pooling` is the model's, or the mean.

        With "none" a text has a row for each token, and several texts give a list of matrices.
        `truncate` cuts each text where sentence-transformers does, or else at the context.
        `prompt_name` picks one of the model's prompts, such as "query". `dimensions` keeps only the
        first values, which are then normalized.
        """
        options = {"normalize": normalize, "truncate": truncate, "prompt_name": prompt_name}
        return self._run(calls.embeddings(self._inputs, text, pooling, dimensions, **options))

    def rerank(self, query: str, documents: str | Sequence[str], *, truncate: bool = False) -> Any:
        """Each document's score, as the classifier's logit. Higher is more relevant.

        A Qwen3 reranker gives a row for each document: the probabilities of "yes" and "no".
        """
        return self._run(calls.rankings(self._inputs, query, documents, truncate))

    @overload
    def score(self, text: Text, *, context: str = "") -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Sequence[Text], *, context: str = "") -> list[Score]: ...
    def score(self, text: Text | Sequence[Text], *, context: str = "") -> Any:
        """How likely the model finds a text after `context`, as a `Score`.

        With no context and no BOS, nothing predicts the first token, and the sum leaves it out.
        """
        return self._run(calls.scores(self._inputs, text, context))

    @overload
    def intermediates(  # type: ignore[overload-overlap]
        self, text: Text | Messages, names: str | Sequence[str], **options: Unpack[PromptKeywords]
    ) -> dict[str, Floats]: ...
    @overload
    def intermediates(
        self,
        text: Sequence[Text | Messages],
        names: str | Sequence[str],
        **options: Unpack[PromptKeywords],
    ) -> list[dict[str, Floats]]: ...
    def intermediates(self, text: Any, names: str | Sequence[str], **options: Any) -> Any:
        """A row for each token, of each of some `intermediate_names`. "blk.3" is that layer's.

        The tokens are those of `tokenize`, so messages and chat options go through the template.
        """
        return self._run(calls.intermediates(self._inputs, text, names, options))

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, prompt: Text, *, n: None = None, **options: Unpack[GenerateKeywords]
    ) -> Completion: ...
    @overload
    async def agenerate(
        self,
        prompt: Text | Sequence[Text],
        *,
        n: int | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> list[Completion]: ...
    async def agenerate(self, prompt: Text | Sequence[Text], **options: Any) -> Any:
        return await self._arun(lambda: self._completions(prompt, options, chat=False))

    @overload
    async def achat(  # type: ignore[overload-overlap]
        self,
        messages: _Chat,
        *,
        n: None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatKeywords],
    ) -> Completion: ...
    @overload
    async def achat(
        self,
        messages: _Chats,
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatKeywords],
    ) -> list[Completion]: ...
    @overload
    async def achat(
        self,
        messages: _Chats,
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[ChatKeywords],
    ) -> Stream: ...
    async def achat(self, messages: _Chats, *, stream: bool = False, **options: Any) -> Any:
        if stream:
            import asyncio

            return await asyncio.to_thread(lambda: self.chat(messages, stream=True, **options))
        return await self._arun(lambda: self._completions(messages, options, chat=True))

    async def arun_tools(
        self, messages: _Chat, *, max_rounds: int = 8, **options: Unpack[ChatKeywords]
    ) -> ToolRun:
        return await tool_loop.arun(tool_loop.tool_loop(self.achat, messages, options, max_rounds))

    async def aembed(
        self,
        text: Text | Sequence[Text],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Any:
        options = {"normalize": normalize, "truncate": truncate, "prompt_name": prompt_name}
        return await self._arun(
            lambda: calls.embeddings(self._inputs, text, pooling, dimensions, **options)
        )

    async def arerank(
        self, query: str, documents: str | Sequence[str], *, truncate: bool = False
    ) -> Any:
        return await self._arun(lambda: calls.rankings(self._inputs, query, documents, truncate))

    @overload
    async def ascore(self, text: Text, *, context: str = "") -> Score: ...  # type: ignore[overload-overlap]
    @overload
    async def ascore(self, text: Sequence[Text], *, context: str = "") -> list[Score]: ...
    async def ascore(self, text: Text | Sequence[Text], *, context: str = "") -> Any:
        return await self._arun(lambda: calls.scores(self._inputs, text, context))

    def tokenize(self, text: str | Messages, **options: Unpack[PromptKeywords]) -> list[int]:
        """The tokens that `generate` would start from, or for messages those that `chat` would.

        A text that comes with chat options is a user's message.
        """
        chat = not isinstance(text, str | bytes)
        return calls.lone_prompt(self._inputs, text, [], options, chat=chat).tokens

    def detokenize(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._model.decode(tokens, special=special).decode(errors="replace")

    def save_state(
        self, text: Text | Messages, *, images: Any = None, **options: Unpack[PromptKeywords]
    ) -> State:
        """A prompt's KV cache, as a state. Tokens that are not cached are prefilled first.

        The prompt is the one of `generate`, or with messages or chat options that of `chat`.
        """
        text, chat = calls.find_messages(text)
        prompt = calls.lone_prompt(self._inputs, text, listed_images(images), options, chat=chat)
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

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: calls.Call[_T]) -> _T:
        self._model.run(call.requests)
        return call.result()

    async def _arun(self, prepare: Callable[[], calls.Call[_T]]) -> _T:
        import asyncio

        call = await asyncio.to_thread(prepare)  # Tokenizing would hold up the loop.
        await self._model.arun(call.requests)
        return call.result()

    def _completions(
        self, given: Any, options: Settings, *, chat: bool, stream: bool = False
    ) -> calls.Call[Completion | list[Completion]]:
        return calls.completions(
            self._inputs, given, options, chat=chat, stream=stream, cache=self._cache
        )
