"""The half of llama-cpp-python's `Llama` that deals in text: completions, chats and embeddings."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ..api.callbacks import SomeCallbacks
from ..api.input_processor import InputProcessor, Messages, Text, as_text, with_images
from ..api.openai import shapes
from ..api.openai.responses import (
    ChatResponder,
    TextResponder,
    embedding_list,
    embedding_usage,
    total_usage,
)
from ..api.params import RequestParams
from ..config.chat import ChatOptions
from ..engine.requests.base import Floats
from ..engine.requests.generation import GenerationRequest
from ..engine.requests.generation_params import Prompt
from ..engine.requests.pooling_request import PoolingRequest
from ..engine.results import Chunk, Completion, Usage, describe_speed
from ..errors import InputError, UnsupportedError
from .arguments import passed_on
from .tokens import TokenModel

_RECENT_TOKENS = 16  # What a user's tokenizer is shown of the text before a token.


class TextModel(TokenModel):
    """The base of both `Llama` classes, with their completions, chats and embeddings."""

    _handlers: ClassVar[dict[str, Callable[..., Any]]] = {}
    """The chat handlers that programs have registered under a `chat_format`."""

    def create_completion(
        self,
        prompt: Text,
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: SomeCallbacks = None,
        logits_processor: SomeCallbacks = None,
        grammar: object = None,
        logit_bias: Mapping[Any, float] | None = None,
        **kwargs: Any,
    ) -> shapes.CreateCompletionResponse | Iterator[shapes.CreateCompletionResponse]:
        """Continue a text or a list of tokens. No chat template is applied.

        A `max_tokens` of None, 0 or -1 means until the model stops or the context is full. If the
        model can fill in a middle, it writes what leads up to `suffix`. If not, `suffix` is
        appended to its answer. Further keywords are those of `Engine.generate`.
        """
        logprobs = None if logprobs is False else logprobs
        options = passed_on(locals(), "prompt", "suffix", "echo", "stream", "model")
        options.setdefault("prompt_logprobs", logprobs if echo else None)
        params = self._params(options, chat=False)
        if params.images and suffix is not None:
            raise UnsupportedError("A suffix is not supported with images.")
        asked = self._prompt(prompt, params)
        text = asked.text or ""
        if not text and (echo or logprobs is not None):  # Nothing else needs the tokens' text.
            text = self._bytes(asked.tokens, None, special=False).decode(errors="replace")
        appended = as_text(suffix or "")
        if suffix is not None and self._model.tokenizer.infill:
            if echo and logprobs is not None:
                raise InputError("echo with logprobs cannot line up with a suffix. Leave one out.")
            asked, appended = self._infill(asked.tokens, appended), ""
        requests = self._requests(asked, params, stream=stream)
        name, texts = model or self.model_path, [text] * len(requests)
        responder = TextResponder(self._model.tokenizer, name, prompts=texts, echo=echo)
        if stream:
            chunks = self._chunks(requests, appended)
            return (part for one in chunks for part in responder.parts(one, requests[one.index]))
        answers, usage = self._run(requests)
        answers = [replace(one, text=one.text + appended) for one in answers]
        return responder.whole(answers, usage)  # type: ignore[no-any-return]

    __call__ = create_completion

    def create_chat_completion(
        self,
        messages: Messages,
        functions: Sequence[Any] | None = None,
        function_call: Any = None,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: Mapping[str, Any] | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: SomeCallbacks = None,
        grammar: object = None,
        logit_bias: Mapping[Any, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        **kwargs: Any,
    ) -> shapes.CreateChatCompletionResponse | Iterator[shapes.CreateChatCompletionStreamResponse]:
        """Answer through `chat_handler`, else `chat_format`, else the model's own template."""
        options = passed_on(locals())
        if handler := self.chat_handler or self._handlers.get(str(self.chat_format)):
            return handler(llama=self, **options)  # type: ignore[no-any-return]
        if self._inputs.defaults.template != self.chat_format:
            self._inputs = self._with_template(self.chat_format)
        prompt = functools.partial(self._chat_prompt, self._inputs)
        return self._respond(prompt, options)  # type: ignore[no-any-return]

    def _respond(
        self, prompt: Callable[[Messages, ChatOptions], Prompt], given: Mapping[str, Any]
    ) -> Any:
        """`given` are the arguments of `create_chat_completion`."""
        options = passed_on(given, "messages", "stream", "model", "top_logprobs")
        top, stream = given.get("top_logprobs"), bool(given.get("stream"))
        options["logprobs"] = (top or 0) if given.get("logprobs") or top else None
        params = self._params(options, chat=True)
        assert params.chat
        asked = prompt(with_images(given["messages"], params.images), params.chat)
        requests = self._requests(asked, params, stream=stream)
        name, old = given.get("model") or self.model_path, bool(given.get("functions"))
        responder = ChatResponder(self._model.tokenizer, name, functions=old)
        if stream:
            return (part for chunk in self._chunks(requests) for part in responder.parts(chunk))
        return responder.whole(*self._run(requests))

    def _embedding_response(
        self, requests: Sequence[PoolingRequest], model: str | None, encoding_format: str
    ) -> shapes.CreateEmbeddingResponse:
        if encoding_format not in ("float", "base64"):
            raise InputError(f"encoding_format is {encoding_format!r:.40}. Use float or base64.")
        fields = {"model": model or self.model_path, "usage": embedding_usage(requests)}
        return embedding_list(self._embed(requests), encoding_format, **fields)  # type: ignore[no-any-return]

    def _embed(self, requests: Sequence[PoolingRequest]) -> list[Floats]:
        self._model.run(requests)
        return [request.results[0] for request in requests]

    def _tokenized(self, texts: Sequence[Any]) -> list[Any]:
        return [self.tokenize(one) if isinstance(one, str | bytes) else one for one in texts]

    def _params(self, arguments: Mapping[str, Any], *, chat: bool) -> RequestParams:
        """Translate a method's arguments, whose defaults are partly the model's attributes."""
        self._model.require("logits")
        limit, seed = arguments.get("max_tokens") or -1, arguments.get("seed")
        options = {"repeat_last_n": self.last_n_tokens_size, **arguments}
        options["max_tokens"] = max(limit, -1) if isinstance(limit, int) else limit
        options["seed"] = self._next_seed() if seed is None else seed
        return self._inputs.params(options, chat=chat)

    def _prompt(self, prompt: Text, params: RequestParams) -> Prompt:
        own = self._own_tokenizer is not None and not params.images
        if own and isinstance(prompt, str | bytes) and prompt:
            return Prompt(self.tokenize(prompt, special=True), as_text(prompt))
        return self._inputs.prompt(prompt, params)

    def _infill(self, prefix: list[int], suffix: str) -> Prompt:
        after = self._inputs.continuation(suffix, functools.partial(self.tokenize, add_bos=False))
        return self._inputs.infill_prompt(prefix, after, suffix_first=self.spm_infill)

    def _with_template(self, template: str | None) -> InputProcessor:
        return InputProcessor(self._model, replace(self._inputs.defaults, template=template))

    def _chat_prompt(
        self, inputs: InputProcessor, messages: Messages, options: ChatOptions
    ) -> Prompt:
        prompt = inputs.chat_prompt(messages, options)
        if self._own_tokenizer is None:
            return prompt
        if prompt.image_spans:
            raise UnsupportedError("Images are not supported with a tokenizer of your own.")
        # The user's tokenizer gets the text between the template's own control tokens.
        again: list[int] = []
        controls = self._model.tokenizer.control_tokens
        for control, run in itertools.groupby(prompt.tokens, controls.__contains__):
            some = list(run)
            again += some if control else self.tokenize(self._model.decode(some), add_bos=False)
        return replace(prompt, tokens=again)

    def _requests(
        self, prompt: Prompt, params: RequestParams, *, stream: bool
    ) -> list[GenerationRequest]:
        if self._own_tokenizer is not None:
            callbacks = replace(params.sampling.callbacks, piece=self._last_piece)
            params = params.with_sampling(callbacks=callbacks)
        return self._inputs.generations([prompt], params, stream=stream, cache=self.cache)

    def _last_piece(self, tokens: list[int]) -> bytes:
        return self._bytes(tokens[-1:], tokens[-_RECENT_TOKENS:-1], special=False)

    def _run(self, requests: Sequence[GenerationRequest]) -> tuple[list[Completion], Usage]:
        self._model.run(requests)
        self._conclude(requests)
        return [request.completion for request in requests], total_usage(requests, len(requests))

    def _chunks(self, requests: Sequence[GenerationRequest], appended: str = "") -> Iterator[Chunk]:
        context, _ = self._sizes()
        read, unread = requests[0].tokens[:-1], requests[0].tokens[-1:]
        for chunk in self._model.submit(requests):
            if chunk.index == 0:  # The reader may leave, and the answer may be far ahead of it.
                unread += chunk.tokens
                read += unread[:-1]
                del unread[:-1]
                if requests[0].image_spans:
                    self._context.become([])
                else:
                    self._context.follow(read if len(read) <= context else read[-context:])
            yield replace(chunk, text=chunk.text + appended) if chunk.completion else chunk
        self._conclude(requests)

    def _conclude(self, requests: Sequence[GenerationRequest]) -> None:
        self._context.continue_from(requests[0].tokens, requests[0].image_spans)
        if self.verbose and not self._no_perf:
            print(describe_speed(requests[0].completion), file=sys.stderr)
