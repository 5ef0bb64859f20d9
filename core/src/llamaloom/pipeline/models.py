"""Computes what a step asks of its model."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ..api.input_processor import InputProcessor
from ..api.media import Media
from ..api.model_spec import ModelSpec
from ..api.params import CONSTRAINTS, RequestParams, Settings
from ..chat.images import take_images
from ..config.chat import ChatOptions
from ..engine.decoding.sampler_chain import sampler_types
from ..engine.model import LoadedModel
from ..engine.multimodal.image_spans import with_image_tokens
from ..engine.requests.base import Floats
from ..engine.requests.choice_scoring import ChoiceScoring
from ..engine.requests.generation_params import Prompt
from ..errors import InputError
from ..hookspecs import Message
from ..plugins import Plugins

if TYPE_CHECKING:
    from ..chat.turn import Turn

_NO_FILES = Media(hosts=(), any_file=False)  # Images arrive here as bytes.
_DECIMALS = 8
_FIRST_DRAWING_ORDER = 200  # From this order on, sampler stages shape the random draw.


class Reply(NamedTuple):
    """A call's JSON value, and whether `max_tokens` cut it off."""

    value: Any
    cut: bool = False


class BoundModel:
    """A loaded model with one step's options, behind the methods of `hookspecs.StepModel`."""

    def __init__(self, model: LoadedModel, spec: ModelSpec, sampling: Settings) -> None:
        self._model, self._spec = model, spec
        self._sampling = _greedy_by_default(sampling, model.plugins)
        self._inputs = InputProcessor(model, replace(spec.defaults, sampling=self._sampling))
        self._chatting = ChatOptions(**spec.chatting)

    async def chat(self, messages: Sequence[Message]) -> Reply:
        prompt = self._inputs.chat_prompt(messages, self._chatting, _NO_FILES)
        images = [_NO_FILES.read(one, name) for name, one in take_images(messages)[1]]
        return await self._answer(prompt, b"".join(one for one in images if type(one) is bytes))

    async def complete(self, prompt: str, literal: Sequence[tuple[int, int]] | None) -> Reply:
        """Only a prompt with `literal` ranges spells control tokens, and only outside them."""
        tokens = self._model.encode(prompt, special=literal is not None, literal=literal or ())
        return await self._answer(Prompt(tokens))

    async def weigh(self, messages: Sequence[Message], choices: Sequence[str]) -> Reply:
        model, tokenizer = self._model, self._model.tokenizer
        if chatting := self._spec.has_template(model.file):
            direct = self._chatting.model_copy(update={"reasoning_budget": 0})
            asked = self._inputs.chat_prompt(messages, direct, _NO_FILES)
            turn, prompt, spans = cast("Turn", asked.reply), list(asked.tokens), asked.image_spans
            if turn.syntax.start == "reasoning" and turn.syntax.reasoning:
                prompt += tokenizer.encode_exactly(turn.syntax.reasoning[1] + "\n\n", special=True)
        elif take_images(messages)[1]:
            raise InputError("A model with no chat template takes no images here.")
        else:
            spans = ()
            prompt = model.encode("\n\n".join(message["content"] for message in messages))
        if model.runner.plan.model.is_encoder_decoder:
            spelled = [tokenizer.encode(choice) for choice in choices]
        else:
            parted = model.pieces(prompt[-1:], special=True)[-1:].isspace()
            space = " " if not parted and (tokenizer.adds_space or not chatting) else ""
            spelled = [tokenizer.encode_exactly(space + choice) for choice in choices]
        scoring = ChoiceScoring(model, with_image_tokens(prompt, spans), spelled)
        for request in scoring.requests:
            request.image_spans = spans
        await self._model.arun(scoring.requests)
        return Reply([float(f"{probability:.6g}") for probability in scoring.probabilities()])

    async def embed(self, text: str, normalize: bool, truncate: bool) -> Reply:
        pooling = self._inputs.pooling()
        pooling = pooling if pooling in ("cls", "last") else "mean"  # One vector for the text.
        requests = self._inputs.embeddings([text], pooling, normalize=normalize, truncate=truncate)
        await self._model.arun(requests)
        return Reply(_short(requests[0].results[0]))

    async def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> Reply:
        requests = self._inputs.rankings(query, documents, truncate=truncate)
        await self._model.arun(requests)
        return Reply(_short(np.array([one.results[0][0] for one in requests], np.float32)))

    @functools.cached_property
    def _params(self) -> RequestParams:
        return self._inputs.params({})

    async def _answer(self, prompt: Prompt, images: bytes = b"") -> Reply:
        params, options = self._params, self._sampling
        if (seed := params.sampling.options.seed) is not None:
            # With the same seed for all, every record would make the same draws.
            digest = hashlib.sha256(json.dumps([seed, prompt.tokens]).encode() + images).digest()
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
        if (choices := options.get("choices")) and answer.text not in choices:
            raise InputError(f"The answer stops within a choice, at {answer.text!r:.60}. See stop.")
        return Reply(answer.text, cut=answer.finish_reason == "length")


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
