"""Gives each step its model, as `hookspecs.StepModel` describes."""

import functools
import hashlib
import json
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from ..api.input_processor import InputProcessor
from ..api.media import Media
from ..api.model_spec import ModelSpec
from ..api.params import CONSTRAINTS, RequestParams, Settings
from ..config.chat import ChatOptions
from ..engine.decoding.sampler_chain import sampler_types
from ..engine.model import LoadedModel
from ..engine.requests.base import Floats
from ..engine.requests.choice_scoring import ChoiceScoring
from ..engine.requests.generation_params import Prompt
from ..errors import InputError
from ..hookspecs import Message
from ..hookspecs.templates import Rendered
from ..plugins import Plugins

_NO_FILES = Media(hosts=(), any_file=False)  # A record does not get to name what is read.
_DECIMALS = 8
_FIRST_DRAWING_ORDER = 200  # From this order on, sampler stages shape the random draw.

cut_answers: ContextVar[list[str]] = ContextVar("cut_answers")
"""The current record's answers that `max_tokens` cut off."""


class BoundModel:
    """A loaded model with one step's options, as that step calls it."""

    def __init__(self, model: LoadedModel, spec: ModelSpec, sampling: Settings) -> None:
        self._model, self._spec = model, spec
        self._sampling = _greedy_by_default(sampling, model.plugins)
        self._inputs = InputProcessor(model, replace(spec.defaults, sampling=self._sampling))
        self._chatting = ChatOptions(**spec.chatting)

    async def chat(self, messages: Sequence[Message]) -> str:
        return await self._answer(self._inputs.chat_prompt(messages, self._chatting, _NO_FILES))

    async def complete(self, prompt: str) -> str:
        literal = prompt.literal if isinstance(prompt, Rendered) else ()
        tokens = self._model.encode(prompt, special=isinstance(prompt, Rendered), literal=literal)
        return await self._answer(Prompt(tokens))

    async def weigh(self, messages: Sequence[Message], choices: Sequence[str]) -> list[float]:
        model, tokenizer = self._model, self._model.tokenizer
        if chatting := self._spec.has_template(model.file):
            direct = self._chatting.model_copy(update={"reasoning_budget": 0})
            turn = self._inputs.chat.prepare(messages, direct)
            prompt = turn.tokens
            if turn.syntax.start == "reasoning" and turn.syntax.reasoning:
                prompt += tokenizer.encode_exactly(turn.syntax.reasoning[1] + "\n\n", special=True)
        else:
            prompt = model.encode("\n\n".join(message["content"] for message in messages))
        if model.runner.plan.model.is_encoder_decoder:
            spelled = [tokenizer.encode(choice) for choice in choices]
        else:
            parted = model.pieces(prompt[-1:], special=True)[-1:].isspace()
            space = " " if not parted and (tokenizer.adds_space or not chatting) else ""
            spelled = [tokenizer.encode_exactly(space + choice) for choice in choices]
        await self._model.arun((scoring := ChoiceScoring(model, prompt, spelled)).requests)
        return [float(f"{probability:.6g}") for probability in scoring.probabilities()]

    async def embed(
        self, text: str, *, normalize: bool = True, truncate: bool = False
    ) -> list[float]:
        pooling = self._inputs.pooling()
        pooling = pooling if pooling in ("cls", "last") else "mean"  # One vector for the text.
        requests = self._inputs.embeddings([text], pooling, normalize=normalize, truncate=truncate)
        await self._model.arun(requests)
        return _short(requests[0].results[0])

    async def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False
    ) -> list[float]:
        requests = self._inputs.rankings(query, documents, truncate=truncate)
        await self._model.arun(requests)
        return _short(np.array([request.results[0][0] for request in requests], np.float32))

    @functools.cached_property
    def _params(self) -> RequestParams:
        return self._inputs.params({})

    async def _answer(self, prompt: Prompt) -> str:
        params, options = self._params, self._sampling
        if (seed := params.sampling.options.seed) is not None:
            # With the same seed for all, every record would make the same draws.
            digest = hashlib.sha256(json.dumps([seed, prompt.tokens]).encode()).digest()
            params = params.with_options(seed=int.from_bytes(digest[:7], "little") + (1 << 32))
        await self._model.arun(requests := self._inputs.generations([prompt], params))
        answer, most = requests[0].completion, params.sampling.options.max_tokens
        if answer.finish_reason == "length":
            if len(answer.tokens) != most:
                raise InputError("The answer filled the context. Set max_tokens, or raise n_ctx.")
            if any(options.get(name) is not None for name in CONSTRAINTS):
                raise InputError(f"The answer was not complete after max_tokens, which is {most}.")
            if answer.reasoning_content and not answer.text.strip():
                raise InputError("The reasoning used up max_tokens. Set reasoning_budget below it.")
            cut_answers.get([]).append(answer.text)
        if (choices := options.get("choices")) and answer.text not in choices:
            raise InputError(f"The answer stops within a choice, at {answer.text!r:.60}. See stop.")
        return answer.text


def _greedy_by_default(sampling: Settings, plugins: Plugins) -> Settings:
    """A label or a fact is the model's likeliest, unless an option says how to draw it."""
    if sampling.get("choices") is None and sampling.get("json_schema") is None:
        return sampling
    stages = [one for one in sampler_types(plugins) if one.order >= _FIRST_DRAWING_ORDER]
    drawing = {name for stage in stages for name in stage.model_fields}
    if "greedy" not in drawing or sampling.keys() & {*drawing, "samplers"}:
        return sampling
    return {**sampling, "greedy": True}


def _short(values: Floats) -> list[float]:
    """Floats in their shortest float32 form. As doubles they would have 17 digits."""
    rounded: list[float] = values.astype(np.float64).round(_DECIMALS).tolist()
    return rounded
