"""A call's parameters: keyword options, read once into typed values over a model's defaults."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_origin

from pydantic import BaseModel

from ..config.chat import ChatOptions
from ..config.options import RequestOptions
from ..config.python_types import TYPE_ERRORS, is_type, type_adapter
from ..config.validation import validate
from ..engine.decoding.sampler_chain import configure_samplers
from ..engine.decoding.sampling_defaults import SamplingDefaults
from ..engine.decoding.suppression import with_suppression
from ..engine.model import LoadedModel
from ..engine.requests.generation_params import SamplingParams
from ..engine.requests.pooling_request import Pooling
from ..errors import InputError, warn
from .callbacks import make_callbacks

Settings = Mapping[str, Any]
"""Options by name, as a user gave them."""
CONSTRAINTS = ("grammar", "json_schema", "regex", "choices")
CHAT_ALIASES = {"functions": "tools", "function_call": "tool_choice"}
SAMPLING_ALIASES = ("max_completion_tokens", "response_format")
"""These two hold OpenAI's names for options."""
_EXCLUSIVE = [CONSTRAINTS, ("chat_template", "chat_template_file")]
_DECLARED = [*RequestOptions.model_fields, *ChatOptions.model_fields]
_NOT_OF_SAMPLERS = {*_DECLARED, "images", "logits_processor", "stopping_criteria"}
_BESIDE = {"description", "strict", "schema"}  # What OpenAI's json_schema has beside its name.


@dataclass(frozen=True)
class RequestDefaults:
    """What a model's requests get unless they say otherwise."""

    sampling: Settings = field(default_factory=dict)
    chatting: Settings = field(default_factory=dict)
    template: str | None = None
    """Jinja or a format's name, in place of the model's chat template."""
    template_file: str | None = None
    pooling: Pooling | None = None
    fallback_pooling: Pooling = "mean"
    """For a model whose file names none."""
    file_sampling: bool = True
    """Whether the sampling options that the model's file recommends apply."""


@dataclass(frozen=True)
class RequestParams:
    """The validated options of one call that generates."""

    sampling: SamplingParams
    chat: ChatOptions | None
    """None if the prompt is a text to continue."""
    images: Sequence[Any]
    given: frozenset[str]
    """The names of the options that came with the call, and not from the defaults."""

    def with_sampling(self, **changes: Any) -> "RequestParams":
        return replace(self, sampling=replace(self.sampling, **changes))

    def with_options(self, **changes: Any) -> "RequestParams":
        """A copy with other values, which are valid already, for fields of `RequestOptions`."""
        return self.with_sampling(options=self.sampling.options.model_copy(update=changes))


def parse_params(
    model: LoadedModel, options: Settings, defaults: RequestDefaults, *, chat: bool
) -> RequestParams:
    """Validate a call's options. One that is None has its default."""
    given = _without_aliases(options)
    if not chat and (misplaced := given.keys() & ChatOptions.model_fields):
        raise InputError(f"{min(misplaced)} is an option of a chat. Give messages, and not a text.")
    merged = overlaid(_without_aliases({**defaults.sampling, **defaults.chatting}), given)
    schema = merged.get("json_schema")
    output_type = schema if schema is None or is_type(schema) else Any
    if is_type(schema):
        merged["json_schema"] = _schema_of_type(schema)
    callbacks = make_callbacks(merged.get("logits_processor"), merged.get("stopping_criteria"))
    own = validate(RequestOptions, among(RequestOptions.model_fields, merged))
    staged = {k: v for k, v in merged.items() if k not in _NOT_OF_SAMPLERS and v is not None}
    recommended = model.sampling_defaults if defaults.file_sampling else SamplingDefaults()
    if own.samplers is None and (order := recommended.order_for(model.plugins, staged)):
        own = own.model_copy(update={"samplers": order})
    samplers = configure_samplers(model.plugins, staged, order=own.samplers, others=_DECLARED)
    samplers = with_suppression(model.tokenizer, map(recommended.fill, samplers))
    return RequestParams(
        SamplingParams(own, samplers, callbacks, output_type=output_type),
        validate(ChatOptions, among(ChatOptions.model_fields, merged)) if chat else None,
        listed_images(merged.get("images")),
        frozenset(given),
    )


def overlaid(defaults: Settings, given: Settings) -> dict[str, Any]:
    """Options over defaults. One also replaces those it excludes, as a schema does a grammar."""
    replaced = {name for group in _EXCLUSIVE if given.keys() & group for name in group}
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(given)


def among(names: Container[str], given: Settings) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def listed_images(images: Any) -> list[Any]:
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def _without_aliases(options: Settings) -> dict[str, Any]:
    """The options that are not None, with OpenAI's and llama-cpp-python's forms as ours."""
    aliases = (*CHAT_ALIASES, *SAMPLING_ALIASES)
    given = {k: value for k, value in options.items() if value is not None and k not in aliases}
    if (limit := options.get("max_completion_tokens")) is not None:
        if given.get("max_tokens", -1) not in (-1, limit):
            warn("max_tokens has no effect beside max_completion_tokens.")
        given["max_tokens"] = limit
    for old, new in CHAT_ALIASES.items():
        if value := options.get(old):
            if given.setdefault(new, value) is not value:
                raise InputError(f"{old} is the old name of {new}. Give only one of the two.")
            given.setdefault("parallel_tool_calls", False)

    grammar, schemas = given.get("grammar"), [_schema_of(options.get("response_format"))]
    if hasattr(grammar, "_grammar"):  # A LlamaGrammar.
        given["grammar"] = getattr(grammar, "_grammar", None)
        schemas.append(getattr(grammar, "_json_schema", None))
    elif isinstance(grammar, str) and grammar.startswith("%json "):  # Of json_schema_to_gbnf.
        schemas.append(given.pop("grammar").removeprefix("%json "))
    schemas = [schema for schema in (*schemas, given.get("json_schema")) if schema is not None]
    if len(schemas) > 1:
        raise InputError("Two schemas were given, as response_format, grammar or json_schema.")
    return given | {"json_schema": schemas[0]} if schemas else given


def _schema_of_type(kind: Any) -> dict[str, Any]:
    try:
        if get_origin(kind) is None and issubclass(kind, BaseModel):  # It may override this.
            return dict(kind.model_json_schema())
        return type_adapter(kind).json_schema()
    except TYPE_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The type {kind!r:.80} has no JSON Schema: {cause}") from None


def _schema_of(form: Any) -> Any:
    if form is None or is_type(form):
        return form
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema", "json_schema": {"schema": schema}} if (
            schema is not None
        ):
            return schema
        case {"type": "json_object" | "json_schema", "schema": schema} if schema is not None:
            return schema
        case {"type": "json_object"} if form.get("json_schema") is None:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"name": _, **rest}} if rest.keys() <= _BESIDE:
            return {"type": "object"}  # OpenAI's schema is optional.
    raise InputError(
        f"response_format is {form!r:.80}. Give the type text, json_object, or json_schema with "
        "a schema; or a type, such as a pydantic class."
    )
