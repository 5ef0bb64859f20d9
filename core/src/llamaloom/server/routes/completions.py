"""OpenAI's completions and chat completions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from fastapi import Response
from pydantic import Field

from ... import __version__
from ...api import requests, shapes
from ...api.responses import ChatResponder, TextResponder
from ...engine.generation import Generation, Prompt
from ...engine.results import Chunk, Completion
from ...errors import InputError, UnsupportedError
from .. import prompts
from ..answering import EVENTS, Answers, Form, answer, check_count, is_progress
from ..fields import MOST_LOGPROBS, Generating
from ..served import Served
from ..wire import Items, Objects, Visiting, make_router

router = make_router()
_Part = TypeVar("_Part", Chunk, Completion)


class ChatBody(Generating):
    messages: Objects = Field(examples=[[{"role": "user", "content": "Hello"}]])
    n: int = Field(1, gt=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    modalities: Items[str] = ["text"]


class CompletionBody(Generating):
    prompt: str | list[Any] | dict[str, Any] = Field(examples=["Once upon a time"])
    suffix: str = ""
    n: int = Field(1, gt=0)
    best_of: int = 1
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)


def _described(shape: Any) -> dict[int | str, dict[str, Any]]:
    return {200: EVENTS[200] | {"model": shape}}


@router.post("/v1/chat/completions", responses=_described(shapes.CreateChatCompletionResponse))
@router.post("/chat/completions", include_in_schema=False)
async def chat_completions(body: ChatBody, visit: Visiting) -> Response:
    if set(body.modalities) - {"text"}:
        raise UnsupportedError("The only one of the modalities that is supported is text.")

    def prepare(served: Served) -> Form:
        given = body.rest
        functions = bool(given.get("functions"))
        _, prompt = prompts.chat_turn(visit, served, body.messages, given)
        top = (body.top_logprobs or body.n_probs) if body.logprobs or body.top_logprobs else None
        answers = Answers(visit, served, body, [prompt], given, n=body.n, logprobs=top)
        return _Chat(answers, functions=functions)

    return await answer(visit, body, prepare)


@router.post("/v1/completions", responses=_described(shapes.CreateCompletionResponse))
async def completions(body: CompletionBody, visit: Visiting) -> Response:
    if body.best_of > body.n:
        raise UnsupportedError("best_of is not supported. Ask for n answers with logprobs.")
    if body.suffix and body.echo:
        raise InputError("echo cannot line up with a suffix. Leave one out.")
    given, _ = prompts.split_prompts(body.prompt)
    check_count(visit, len(given))

    def prepare(served: Served) -> Form:
        asked = [prompts.read_prompt(visit, served.model, one) for one in given]
        texts = [prompts.prompt_text(served.model, one, special=False) for one in asked]
        if body.suffix:
            asked = [_with_suffix(served, one, body.suffix) for one in asked]
        top, echoed = body.logprobs, body.logprobs if body.echo else None
        answers = Answers(
            visit, served, body, asked, body.rest, n=body.n, logprobs=top, prompt_logprobs=echoed
        )
        return _Text(answers, texts, echo=body.echo)

    return await answer(visit, body, prepare)


def _with_suffix(served: Served, prompt: Prompt, suffix: str) -> Prompt:
    if prompt.pictures:
        raise UnsupportedError("A suffix is not supported with images.")
    model, first = served.model, served.offer.serving.spm_infill
    after = requests.continuing(model, suffix, model.tokenizer.encode)
    return requests.infill_prompt(model, prompt.tokens, after, suffix_first=first)


class _OpenAI(Form):
    _responder: ChatResponder | TextResponder
    _kind: str
    """Of a stream's parts."""
    _nothing: ClassVar[dict[str, Any]]
    """What a choice has that says nothing."""

    def last_events(self) -> Iterator[Any]:
        if self.answers.body.stream_options.include_usage:
            yield self._concluded(self._responder.response(self._kind, []))
        yield b"[DONE]"

    def _dressed(self, parts: Iterable[Any], chunk: Chunk) -> Iterator[Any]:
        extras = {"system_fingerprint": __version__} | self.answers.extras(chunk)
        parts = list(parts)
        if "prompt_progress" in extras and not parts:
            choice = {"index": chunk.index, "finish_reason": None} | self._nothing
            parts = [self._responder.response(self._kind, [choice])]
        for part in parts:
            if part["choices"][0]["finish_reason"]:
                part["timings"] = self.answers.timings(chunk.index)
            yield extras | part

    def _concluded(self, response: Any) -> Any:
        asked, cached, said = self.answers.counts()
        usage = {
            "prompt_tokens": asked,
            "completion_tokens": said,
            "total_tokens": asked + said,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        timings = self.answers.timings(0)
        return response | {"system_fingerprint": __version__, "usage": usage, "timings": timings}


class _Chat(_OpenAI):
    _kind = "chat.completion.chunk"
    _nothing: ClassVar = {"delta": {}}

    def __init__(self, answers: Answers, *, functions: bool) -> None:
        super().__init__(answers)
        tokenizer, name = answers.served.model.tokenizer, answers.served.name
        self._responder: ChatResponder = ChatResponder(
            tokenizer, name, functions=functions, ids=True
        )

    def whole(self) -> Any:
        return self._concluded(self._responder.whole(self.answers.completions))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        return self._dressed(self._responder.parts(chunk), chunk)


class _Text(_OpenAI):
    _kind = "text_completion"
    _nothing: ClassVar = {"text": "", "logprobs": None}

    def __init__(self, answers: Answers, texts: list[str], *, echo: bool) -> None:
        super().__init__(answers)
        tokenizer, name = answers.served.model.tokenizer, answers.served.name
        each = [text for text in texts for _ in range(answers.n)]
        self._responder: TextResponder = TextResponder(
            tokenizer, name, prompts=each, echo=echo, ids=True
        )
        self._echo = echo

    def whole(self) -> Any:
        ended = [self._with_ending(job.completion, job) for job in self.answers.jobs]
        return self._concluded(self._responder.whole(ended))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        job = self.answers.jobs[chunk.index]
        ended = self._with_ending(chunk, job) if chunk.completion else chunk
        # The prompt is echoed with the first part, and its log-probabilities are not known yet.
        return self._dressed(() if is_progress(chunk) else self._responder.parts(ended, job), chunk)

    def _with_ending(self, part: _Part, job: Generation) -> _Part:
        """Scorers echo a text, ask for one token more, and drop the last entry whatever it is."""
        if self._echo and job.ending:
            return replace(part, logprobs=[*(part.logprobs or ()), job.ending])
        return part
