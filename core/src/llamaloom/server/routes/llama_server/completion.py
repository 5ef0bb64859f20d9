"""llama-server's /completion and /infill."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field

from ....api.openai.responses import describe_tokens
from ....engine.requests.generation_params import Prompt
from ....engine.results import Chunk, TokenLogprob
from ... import prompts
from ...fields import GenerationBody, read_params
from ...generation import (
    EVENTS,
    GenerationCall,
    ResponseFormatter,
    answer,
    check_count,
    check_total,
)
from ...http.context import ContextDependency, Items, RequestContext, make_router
from ...served_model import ServedModel

router = make_router()
_SEPARATOR = "\n\n--- snippet ---\n\n"


class _Native(GenerationBody):
    n: int = Field(1, gt=0)
    n_cmpl: int = Field(1, gt=0, description="the same as n")
    return_tokens: bool = False
    response_fields: Items[str] = Field(
        [], max_length=100, description="paths like timings/cache_n"
    )


class NativeBody(_Native):
    """A request to llama-server's /completion."""

    prompt: str | list[Any] | dict[str, Any] = Field(examples=["Once upon a time"])


class Snippet(BaseModel):
    """A piece of another file, as context for infill."""

    text: str
    filename: str = "tmp"


class InfillBody(_Native):
    """A fill-in-the-middle request."""

    input_prefix: str | list[Any]
    input_suffix: str | list[Any]
    input_extra: Items[Snippet] = Field([], max_length=1024)
    prompt: str = Field("", description="the start of the line, after the prefix")


@router.post("/completion", responses=EVENTS)
@router.post("/completions", include_in_schema=False)
async def completion(body: NativeBody, ctx: ContextDependency) -> Response:
    given, _ = prompts.split_prompts(body.prompt)
    check_count(ctx, len(given))

    def prepare(served: ServedModel) -> ResponseFormatter:
        return _formatter(ctx, served, body, [prompts.read_prompt(ctx, served, p) for p in given])

    return await answer(ctx, body, prepare)


@router.post("/infill", responses=EVENTS)
async def infill(body: InfillBody, ctx: ContextDependency) -> Response:
    def prepare(served: ServedModel) -> ResponseFormatter:
        ctx.check_text(served, ctx.json)
        return _formatter(ctx, served, body, [_infill_prompt(served, body)])

    return await answer(ctx, body, prepare)


def _formatter(
    ctx: RequestContext, served: ServedModel, body: _Native, asked: list[Prompt]
) -> ResponseFormatter:
    params, n = read_params(served, body.rest), max(body.n, body.n_cmpl)
    return _NativeFormatter(GenerationCall(ctx, served, body, asked, params, n=n), body)


def _infill_prompt(served: ServedModel, body: InfillBody) -> Prompt:
    """The fill-in-the-middle prompt, cut to fit: first the snippets, then the file's far ends."""
    inputs, model, tokenizer = served.inputs, served.model, served.model.tokenizer

    def encode(given: str | list[Any]) -> list[int]:
        return prompts.mixed_tokens(model, given, add_special=False, special=False)

    prefix = encode(body.input_prefix) + inputs.continuation(body.prompt, encode)
    suffix = body.input_suffix
    suffix = inputs.continuation(suffix, encode) if isinstance(suffix, str) else encode(suffix)
    extra: list[int] = []
    repository, separator = tokenizer.infill_files
    if repository is not None:
        extra += [repository, *encode("myproject\n")]
    for snippet in body.input_extra:
        named = [] if separator is None else [separator, *encode(snippet.filename + "\n")]
        extra += (named or encode(_SEPARATOR)) + encode(snippet.text)
    if separator is not None:
        extra += [separator, *encode("filename\n")]

    room = max(0, served.context * 3 // 4 - 4)
    suffix = suffix[: max(room // 4, room - len(prefix))]
    prefix = _last(prefix, room - len(suffix))
    extra = _last(extra, room - len(suffix) - len(prefix))
    first = served.spec.serving.spm_infill
    return inputs.infill_prompt(prefix, suffix, suffix_first=first, context=extra)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]


class _NativeFormatter(ResponseFormatter):
    def __init__(self, answers: GenerationCall, body: _Native) -> None:
        super().__init__(answers)
        self._body, self._model = body, answers.served.model
        # Each result repeats the biases.
        check_total(8 * len(answers.requests) * len(answers.settings["logit_bias"]))
        self._generated = [0] * len(answers.requests)
        self._texts = [prompts.prompt_text(self._model, p, special=True) for p in answers.prompts]

    def whole(self) -> Any:
        results = []
        for index, whole in enumerate(self.answers.completions):
            tokens = whole.tokens if self._body.return_tokens else []
            said = {"content": whole.text, "tokens": tokens} | self._probabilities(whole.logprobs)
            results.append(self._chosen(self._final(index) | said))
        return results[0] if len(results) == 1 else results

    def events(self, chunk: Chunk) -> Iterator[Any]:
        index = chunk.index
        self._generated[index] += len(chunk.tokens)
        if chunk.text or chunk.tokens or chunk.logprobs or not chunk.completion:
            part = {
                "index": index,
                "content": chunk.text,
                "tokens": chunk.tokens,
                "stop": False,
                "id_slot": self.answers.slots.get(index, -1),
                "tokens_predicted": self._generated[index],
                "tokens_evaluated": len(self.answers.prompts[index // self.answers.n].tokens),
            }
            yield part | self._probabilities(chunk.logprobs) | self.answers.extras(chunk)
        if chunk.completion:
            yield self._chosen(self._final(index))

    def _final(self, index: int) -> dict[str, Any]:
        answers, request = self.answers, self.answers.requests[index]
        whole = request.completion
        full = whole.finish_reason == "length" and len(request.tokens) + 1 >= answers.served.context
        return {
            "index": index,
            "content": "",
            "tokens": [],
            "id_slot": answers.slots.get(index, -1),
            "stop": True,
            "model": answers.served.name,
            "tokens_predicted": whole.usage.completion_tokens,
            "tokens_evaluated": whole.usage.prompt_tokens,
            "generation_settings": answers.settings,
            "prompt": self._texts[index // answers.n],
            "has_new_line": "\n" in whole.text,
            "truncated": request.shifted or full,
            "stop_type": "word" if request.stop_text else "eos" if request.ended else "limit",
            "stopping_word": request.stop_text,
            "tokens_cached": len(request.tokens),
            "timings": answers.timings(index),
        }

    def _probabilities(self, entries: Iterable[TokenLogprob] | None) -> dict[str, Any]:
        if entries is None:
            return {}
        described = describe_tokens(self._model.tokenizer, entries, ids=True)
        for entry in described if self._body.post_sampling_probs else ():
            entry["top_probs"] = entry.pop("top_logprobs")
            for one in entry, *entry["top_probs"]:
                one["prob"] = math.exp(one.pop("logprob"))
        return {"completion_probabilities": described}

    def _chosen(self, result: dict[str, Any]) -> dict[str, Any]:
        """The result, cut down to the `response_fields` if there are any."""
        chosen = {}
        for path in self._body.response_fields:
            value: Any = result
            for key in path.split("/", 8):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                chosen[path] = value
        return chosen if self._body.response_fields else result
