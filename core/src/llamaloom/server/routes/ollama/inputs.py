"""Translates Ollama's chat and generate requests into prompts and parameters."""

from typing import Any, Literal

from pydantic import Field

from ....api.params import RequestParams
from ....engine.requests.generation_params import Prompt
from ....errors import InputError
from ... import prompts
from ...fields import MAX_LOGPROBS, read_params
from ...http import notes
from ...http.context import Items, Objects, RequestContext
from ...http.errors import unsupported
from ...served_model import ServedModel
from .common import ModelBody

_OPTION_NAMES = {
    "num_predict": "max_tokens",
    "num_keep": "keep",
    "penalize_newline": "penalize_nl",
    "draft_num_predict": "draft_max",
    "shift": "context_shift",
}
_MESSAGE_KEYS = {"thinking": "reasoning_content", "tool_name": "name"}
_REFUSED_BY_GENERATE = {
    "template": "Templates here are Jinja. Use raw, or --chat-template",
    "context": "Send the whole conversation to /api/chat",
    **dict.fromkeys(("tools", "functions"), "Use /api/chat"),
}
_ANSWER_TOKENS = 1024
"""The room that truncating a chat leaves for the answer."""


class OllamaGenerationBody(ModelBody):
    """The fields that /api/chat and /api/generate share."""

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = Field("", description="json, or a JSON schema")
    think: bool | str | None = Field(None, description="whether to reason, or the effort")
    truncate: bool = Field(True, description="leave out the oldest turns of a chat that is full")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class OllamaChatBody(OllamaGenerationBody):
    """A request to Ollama's /api/chat. With no messages, it loads or unloads the model."""

    messages: Objects = Field([], examples=[[{"role": "user", "content": "Hello"}]])
    tools: Objects = []


class OllamaGenerateBody(OllamaGenerationBody):
    """A request to Ollama's /api/generate. With no prompt, it loads or unloads the model."""

    prompt: str = Field("", examples=["Hello"])
    suffix: str = ""
    system: str = ""
    images: Items[str] = []
    raw: bool = Field(False, description="continue the prompt, without the chat template")


def read_chat(
    ctx: RequestContext, served: ServedModel, body: OllamaChatBody
) -> tuple[Prompt, RequestParams]:
    fields = _fields(served, body)
    if body.tools:
        fields["tools"] = list(map(_tool, body.tools))
    messages = list(map(_message, body.messages))
    if not body.truncate:
        return prompts.read_chat(ctx, served, messages, fields)
    limit = fields.get("max_tokens")
    reserve = min(limit, _ANSWER_TOKENS) if isinstance(limit, int) and limit > 0 else _ANSWER_TOKENS
    prompt, params, dropped = prompts.read_recent_chat(ctx, served, messages, fields, reserve)
    if dropped:
        notes.note(f"The context is full, so the {dropped} oldest messages were left out.")
    return prompt, params


def read_generate(
    ctx: RequestContext, served: ServedModel, body: OllamaGenerateBody
) -> tuple[Prompt, RequestParams]:
    fields = _fields(served, body)
    for name, advice in _REFUSED_BY_GENERATE.items():
        if fields.pop(name, None):
            raise unsupported(name, advice)
    if not (body.raw or body.suffix) and served.spec.has_template(served.model.file):
        system = [{"role": "system", "content": body.system}] if body.system else []
        user = {"role": "user", "content": body.prompt, "images": body.images}
        return prompts.read_chat(ctx, served, [*system, user], fields)
    if body.system:
        raise InputError("system needs the chat template, and so excludes raw and suffix.")
    given = {"prompt_string": body.prompt, "multimodal_data": body.images}
    prompt = prompts.read_prompt(ctx, served, given)
    if body.suffix:
        ctx.check_text(served, body.suffix)
        prompt = prompts.with_suffix(served, prompt, body.suffix)
    fields.pop("reasoning_effort", None)
    if fields.pop("reasoning", None):
        notes.note("think has no effect without the chat template.")
    return prompt, read_params(served, fields)


def _fields(served: ServedModel, body: OllamaGenerationBody) -> dict[str, Any]:
    """The request's options under our names. `read_params` reports those that are left."""
    given = body.rest | {name: value for name, value in body.options.items() if value is not None}
    if given.get("num_predict") == 0:  # To Ollama, that is no limit.
        del given["num_predict"]
    if given.pop("num_ctx", 0) not in (0, served.context):
        notes.note(f"num_ctx has no effect: the context holds {served.context} tokens (-c).")
    fields = {_OPTION_NAMES.get(name, name): value for name, value in given.items()}
    if body.format:
        fields["json_schema"] = {"type": "object"} if body.format == "json" else body.format
    if isinstance(body.think, bool):
        fields["reasoning"] = body.think
    elif body.think:
        fields |= {"reasoning": True, "reasoning_effort": body.think}
    return fields


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """The `ollama` package leaves out a content that is empty."""
    message = {"content": ""} | {_MESSAGE_KEYS.get(key, key): one for key, one in given.items()}
    if isinstance(role := message.get("role"), str):
        message["role"] = role.lower()
    return message


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The `ollama` package writes a parameter's union of types as one text: "integer, string"."""

    def listed(schema: Any) -> Any:
        match schema:
            case {"type": str(types)} if ", " in types:
                return schema | {"type": types.split(", ")}
        return schema

    match tool:
        case {"function": {"parameters": {"properties": dict(named)} as parameters} as function}:
            properties = {name: listed(schema) for name, schema in named.items()}
            parameters = {**parameters, "properties": properties}
            return tool | {"function": {**function, "parameters": parameters}}
    return tool
