"""Translates the fields of OpenAI's and llama-server's requests into parameters, and back."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from ..api.params import CHAT_ALIASES, SAMPLING_ALIASES, RequestParams, among
from ..config.chat import ChatOptions
from ..config.options import GenerationOptions
from ..engine.decoding.sampler_chain import named_sampler_types
from ..engine.requests.generation_params import SamplingParams
from ..errors import InputError
from ..hookspecs import Sampler, Tokenizer
from ..plugins import installed_plugins
from .http import notes
from .http.context import Body
from .http.errors import unsupported
from .served_model import ServedModel

MAX_LOGPROBS = 100
MAX_SHIFTED_TOKENS = 1 << 17
_MAX_ITEMS = {"stop": 256, "dry_sequence_breakers": 64, "samplers": 64, "logit_bias": 1 << 18}
_LONGEST_ITEM = 1024
_ALIASES = {
    "n_predict": "max_tokens",
    "n_keep": "keep",
    "mirostat": "mirostat_mode",
    "typ_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
    "thinking_budget_tokens": "reasoning_budget",
    "speculative.n_max": "draft_max",
    "reasoning.enabled": "reasoning",
    "reasoning.effort": "reasoning_effort",
    "reasoning.max_tokens": "reasoning_budget",
}
"""Other servers' names for options. An alias wins over the name that it stands for."""
_LABELS = {
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "cache_control"),
    *("chat_format", "reasoning_format", "reasoning_in_content", "speculative.types"),
    "client_metadata",
}
"""Fields that do not affect the completion."""
_REFUSED = {
    "conversation": "Give previous_response_id, or send the whole conversation",
    "previous_response_id": "Only /v1/responses stores responses",
    **dict.fromkeys(("image_data", "images", "multimodal_data"), "Put images in the messages"),
    **dict.fromkeys(("web_search_options", "mcp_servers"), "Give tools that the client runs"),
    "audio": "Models here write only text",
    "background": "A request lasts as long as its connection, so stream it",
    "moderation": "Nothing is moderated here, so check the texts with a model of your own",
    "grammar_lazy": "Give tools, whose grammar starts at a call's first marker",
    "lora": "Here the scales of /lora-adapters apply",
}
"""Unsupported fields that would change the completion, and so are refused rather than ignored."""
_OFF_HERE = {
    "store",
    "truncation",
    "echo",
    "logprobs",
    "backend_sampling",
    "n_discard",
    "n_cache_reuse",
    "reasoning.exclude",
}
"""Unsupported fields that, as false or 0, ask for what happens anyway."""


class StreamOptions(BaseModel):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class GenerationBody(Body):
    """The fields that all generating routes take, beside the samplers' options."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_prompt: bool | None = Field(None, description="reuse the KV cache of earlier prompts")
    id_slot: int = Field(-1, ge=-1, description="the slot to run in, or -1 for any")
    slot_id: int = Field(-1, ge=-1, description="the older name of id_slot")
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS, description="likeliest tokens to report")
    post_sampling_probs: bool = Field(False, description="report those that the samplers left")
    timings_per_token: bool = Field(False, description="put timings in each part of a stream")
    return_progress: bool = Field(False, description="stream the progress of the prompt")
    t_max_predict_ms: float = Field(0, description="after this long, stop at a line's end")
    n_indent: int = Field(0, ge=0, description="stop at a line with less indentation")


@functools.cache
def _stages() -> dict[str, type[Sampler]]:
    return named_sampler_types(installed_plugins())


def option_models() -> list[type[BaseModel]]:
    return [GenerationOptions, *_stages().values()]


@functools.cache
def _option_names() -> frozenset[str]:
    names = (name for model in option_models() for name in model.model_fields)
    return frozenset({*names, *SAMPLING_ALIASES, "lora", "draft_max"})


def report_unread(fields: Mapping[str, Any]) -> None:
    """Refuse or report the fields that nothing reads. Empty ones pass silently."""
    said = {name for name, value in fields.items() if value not in (None, "", [], {})} - _LABELS
    asked = {name for name in said if fields[name] or name not in {*_OFF_HERE, *_REFUSED}}
    if refused := min(asked & _REFUSED.keys(), default=None):
        raise unsupported(refused, _REFUSED[refused])
    notes.ignore(asked)


def read_params(
    served: ServedModel, fields: Mapping[str, Any], *, chat: bool = False
) -> RequestParams:
    """Translate a body's undeclared fields. Those that are no options go to `report_unread`."""
    given = _renamed(fields)
    chat_names = {*ChatOptions.model_fields, *CHAT_ALIASES} if chat else set()
    unknown = given.keys() - _option_names() - chat_names
    report_unread(among(unknown, given))
    options = _sampling_options(served, among(_option_names(), given))
    if chat:
        options |= _chat_options(served, among(chat_names, given))
    return served.inputs.params(options, chat=chat)


def _renamed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are not null, under our names."""
    flat = dict(fields)
    for name in "speculative", "reasoning":
        if isinstance(flat.get(name), dict):
            flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
    names = sorted(flat, key=_ALIASES.__contains__)
    return {_ALIASES.get(name, name): flat[name] for name in names if flat[name] is not None}


def _chat_options(served: ServedModel, given: dict[str, Any]) -> dict[str, Any]:
    tools = given.get("tools")
    if isinstance(tools, list) and (allowed := _allowed_tools(tools, given.get("tool_choice"))):
        given["tools"], given["tool_choice"] = allowed
    if isinstance(variables := given.get(name := "chat_template_kwargs"), dict):
        given[name] = served.spec.chatting.get(name, {}) | variables
    if not served.spec.serving.prefill_assistant:
        given.setdefault("continue_final_message", False)
    return given


def _allowed_tools(tools: list[Any], choice: Any) -> tuple[list[Any], Any] | None:
    """The tools and the choice that OpenAI's choice of `allowed_tools` comes to."""

    def name(tool: Any) -> str | None:
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                return name
        return None

    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return None
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
            names = set(map(name, listed))
            if unknown := names - set(map(name, tools)):
                raise InputError(
                    f"tool_choice allows {unknown.pop()!r:.80}, which is no tool's name."
                )
            return [tool for tool in tools if name(tool) in names], mode
    raise InputError("The allowed_tools of tool_choice need tools, and the mode auto or required.")


def _sampling_options(served: ServedModel, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("grammar") == "":
        del given["grammar"]
    if given.get("lora") == []:  # To llama-server, that is no choice.
        del given["lora"]
    _check_sizes(given)
    if "logit_bias" in given:
        given["logit_bias"] = _biases(given["logit_bias"], served.model.tokenizer)
    if isinstance(seed := given.get("seed"), int) and seed < -1:
        given["seed"] = seed % 2**64
    if isinstance(order := given.get("samplers"), list) and "infill" in order:
        notes.ignore(["samplers.infill"])
        given["samplers"] = [name for name in order if name != "infill"]
    merged = {**served.spec.sampling, **given}
    if merged.get("keep") and not merged.get("context_shift"):
        notes.note("n_keep has no effect without context_shift.")
        given["keep"] = 0
    return given


def effective_max_tokens(served: ServedModel, options: GenerationOptions) -> int:
    """A request's effective `max_tokens`, which the model's own `max_tokens` caps."""
    limits = [options.max_tokens, served.spec.sampling.get("max_tokens", -1)]
    if options.context_shift and options.max_tokens != -2:
        limits.append(MAX_SHIFTED_TOKENS)
    return min((limit for limit in limits if limit >= 0), default=options.max_tokens)


def settings_of(
    served: ServedModel, params: SamplingParams, body: GenerationBody
) -> dict[str, Any]:
    """llama-server's `generation_settings`, which are also valid as a request."""
    options, settings = params.options, dict[str, Any]()
    for sampler in params.samplers:
        settings |= {name: value for name, value in sampler if value is not None}
    settings["mirostat"] = settings.pop("mirostat_mode", 0)
    biases, scales = settings.get("logit_bias", {}).items(), served.model.scales(options.lora)
    return settings | {
        "seed": 0xFFFFFFFF if options.seed is None else options.seed,
        "logit_bias": [{"token": token, "bias": max(bias, -1e30)} for token, bias in biases],
        "grammar": settings.get("grammar", ""),
        "stop": options.stop,
        "max_tokens": options.max_tokens,
        "n_predict": options.max_tokens,
        "n_keep": options.keep,
        "min_keep": options.min_keep,
        "samplers": _optional_stages() if options.samplers is None else options.samplers,
        "reasoning_format": served.spec.chatting.get("reasoning_format", "deepseek"),
        "stream": body.stream,
        "n_probs": body.n_probs,
        "post_sampling_probs": body.post_sampling_probs,
        "timings_per_token": body.timings_per_token,
        "lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)],
    }


def _optional_stages() -> list[str]:
    return [name for name, stage in _stages().items() if not stage.always]


def _check_sizes(options: Mapping[str, Any]) -> None:
    """The engine goes through these for every token, while all requests wait."""
    for name, most in _MAX_ITEMS.items():
        items = [value] if isinstance(value := options.get(name), str) else value
        if isinstance(items, list | dict) and (
            len(items) > most or any(isinstance(i, str) and len(i) > _LONGEST_ITEM for i in items)
        ):
            raise InputError(f"{name} may have {most} items, each of {_LONGEST_ITEM} characters.")


def _biases(given: Any, tokenizer: Tokenizer) -> dict[int, float]:
    """Read `logit_bias`, as a table or pairs. A text stands for its tokens, and false bans."""
    biases: dict[int, float] = {}
    characters = 0
    if isinstance(given, dict):
        given = [[int(k) if k.isdecimal() and len(k) < 20 else k, v] for k, v in given.items()]
    for entry in given if isinstance(given, list) else [given]:
        match [entry.get("token"), entry.get("bias")] if isinstance(entry, dict) else entry:
            case [int() | str() as named, int() | float() as bias] if abs(bias) < 1e300:
                tokens = (
                    [named] if isinstance(named, int) else tokenizer.encode(named[:_LONGEST_ITEM])
                )
                characters += len(named) if isinstance(named, str) else 0
                if characters > 1 << 16:
                    raise InputError("The texts of logit_bias have over 65,536 characters in all.")
                biases |= dict.fromkeys(tokens, -math.inf if bias is False else bias)
            case _:
                raise InputError(
                    f"logit_bias has {entry!r:.60}. Give a token or a text, with a number or false."
                )
    return biases
