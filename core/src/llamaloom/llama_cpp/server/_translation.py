"""Turns llama-cpp-python's server settings into our options, and reports those with no effect."""

import functools
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from ...api.model_spec import ModelSpec, make_model_spec
from ...compat.arguments import load_options
from ...config.command_line import read_override
from ...config.server import ServerOptions
from ...config.validation import validate
from ...errors import InputError, LlamaloomError, UnsupportedError, warn
from ...hub import fetch_model, local_model
from ...system.host import usable_cpus
from ...system.text import read_text
from .. import llama_chat_format as formats
from ._settings import ModelSettings, ServerSettings

_SAMPLING: dict[str, Any] = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.1,
}
"""The original's defaults for a request."""
_MAX_QUEUE = 256
_CACHE_FOLDER = ".cache/llamaloom"
_VISION_HANDLERS = {
    "llava-1-5": formats.Llava15ChatHandler,
    "llava-1-6": formats.Llava16ChatHandler,
    "moondream": formats.MoondreamChatHandler,
    "mtmd": formats.MTMDChatHandler,
}
_OTHER_VISION_FORMATS = (
    *("obsidian", "gemma4", "nanollava", "llama-3-vision-alpha", "minicpm-v-2.6", "qwen2.5-vl"),
)


def server_options(settings: ServerSettings) -> ServerOptions:
    if settings.interrupt_requests:
        warn("interrupt_requests has no effect: requests run together, and none stops another.")
    if settings.root_path:
        warn("root_path has no effect: the routes stay at /, so the proxy must strip the prefix.")
    given = settings.model_dump(
        include={"host", "port", "allowed_origin", "allowed_host", "media_host"}
    )
    given |= {"ssl_key_file": settings.ssl_keyfile, "ssl_cert_file": settings.ssl_certfile}
    if settings.disable_ping_events:
        given["sse_ping_interval"] = 0
    if not isinstance(key := settings.api_key, str | None):  # This message does not show it.
        raise InputError("api_key should be one text. Put it in quotes.")
    # It is set afterwards, since validation would make several keys of one that has a comma.
    keys = [] if key is None else [key.strip()]
    return validate(ServerOptions, given).model_copy(update={"api_key": keys})


def model_specs(models: Sequence[ModelSettings]) -> list[ModelSpec]:
    specs: dict[str, ModelSpec] = {}
    for settings in models:
        if (name := settings.model_alias or settings.model) in specs:
            raise InputError(f"Two models are named {name!r}. Give each its own model_alias.")
        try:
            specs[name] = _model_spec(name, settings)
        except LlamaloomError as error:
            raise InputError(f"{name}: {error}") from None
    return list(specs.values())


def _model_spec(name: str, settings: ModelSettings) -> ModelSpec:
    if settings.vocab_only:
        raise UnsupportedError("vocab_only is not supported: a server loads the weights.")
    for setting, reason in _without_effect(settings).items():
        if setting in settings.model_fields_set:
            warn(f"{name}: {setting} has no effect: {reason}.")
    overrides = dict(pair for text in settings.kv_overrides for pair in read_override(text).items())
    arguments = settings.model_dump() | {"kv_overrides": overrides}
    for threads in "n_threads", "n_threads_batch":
        if arguments[threads] == -1:
            arguments[threads] = len(usable_cpus())
    options = load_options(arguments) | _cache_options(settings)
    options |= {"max_queue": _MAX_QUEUE, "embd_normalize": -1}
    options |= {"mmproj": settings.clip_model_path}
    options |= {"chat_template_kwargs": settings.chat_template_kwargs, "draft_model": None}
    if settings.draft_model:
        options |= {"lookup": True, "draft_max": settings.draft_model_num_pred_tokens}
    sampling = _SAMPLING | {"seed": settings.seed, "repeat_last_n": settings.last_n_tokens_size}
    if formatter := _tokenizers_formatter(settings):
        options["chat_template"] = formatter.source
        sampling["stop"] = [formatter.eos_token] if formatter.eos_token else []
    else:
        options["chat_template"] = _template(settings)
    if repo := settings.hf_model_repo_id:
        find = functools.partial(fetch_model, repo, filename=settings.model, progress=True)
        if encoder := settings.clip_model_path:
            options["mmproj"] = str(fetch_model(repo, filename=encoder, progress=True))
        options["mmproj_auto"] = False
    elif os.path.exists(settings.model):
        find = functools.partial(local_model, settings.model, progress=True)
    else:
        raise InputError(f"The model {os.path.abspath(settings.model)} does not exist.")
    return make_model_spec([name], repo or settings.model, find, options, sampling)


def _without_effect(settings: ModelSettings) -> dict[str, str]:
    """The settings that would have no effect beside the others, with the reasons."""
    reasons = {
        "mul_mat_q": "ggml chooses its kernels",
        "lora_base": "an adapter is never merged into the weights",
    }
    if not settings.embedding:
        reasons["embedding"] = "every model can embed"
    if not settings.logits_all:
        reasons["logits_all"] = "logits are computed only where a request needs them"
    if not settings.cache:
        reasons["cache"] = "the prefix cache in RAM is always on"
        reasons["cache_type"] = reasons["cache_size"] = "cache is not true"
    if not settings.draft_model:
        reasons["draft_model_num_pred_tokens"] = "there is no draft_model"
    if settings.chat_format != "hf-tokenizer-config":
        reasons["hf_tokenizer_config_path"] = "chat_format is not hf-tokenizer-config"
    if settings.chat_format != "hf-autotokenizer":
        reasons["hf_pretrained_model_name_or_path"] = "the model's own tokenizer is used"
    if settings.chat_format in _OTHER_VISION_FORMATS:
        reasons["chat_format"] = "the model's own template is used"
    return reasons


def _cache_options(settings: ModelSettings) -> dict[str, Any]:
    if not settings.cache:
        return {}
    mebibytes = math.ceil(settings.cache_size / 2**20)
    if settings.cache_type == "ram":
        return {"cache_ram": mebibytes}
    return {"cache_dir": _CACHE_FOLDER, "cache_disk": mebibytes}


def _needed(settings: ModelSettings, setting: str) -> str:
    if not (value := getattr(settings, setting)):
        raise InputError(f"The chat_format {settings.chat_format} needs {setting}.")
    return str(value)


def _tokenizers_formatter(settings: ModelSettings) -> formats.Jinja2ChatFormatter | None:
    """The formatter of a Hugging Face tokenizer, if `chat_format` asks for one."""
    if settings.chat_format == "hf-autotokenizer":
        source = _needed(settings, "hf_pretrained_model_name_or_path")
        try:
            return formats.hf_autotokenizer_to_chat_formatter(source)
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer {source} cannot be used. {error}") from None
    if settings.chat_format != "hf-tokenizer-config":
        return None
    text = read_text(path := _needed(settings, "hf_tokenizer_config_path"))
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object.") from None
    return formats.hf_tokenizer_config_to_chat_formatter(config)


def _template(settings: ModelSettings) -> str | None:
    """A format's name or Jinja source. None is the model's own template."""
    if (name := settings.chat_format) not in (*_VISION_HANDLERS, *_OTHER_VISION_FORMATS):
        return name
    _needed(settings, "clip_model_path")
    handler = _VISION_HANDLERS.get(str(name), formats.MTMDChatHandler)
    if not handler.DEFAULT_SYSTEM_MESSAGE:
        return handler.CHAT_FORMAT
    system = {"role": "system", "content": handler.DEFAULT_SYSTEM_MESSAGE}
    return (
        "{% if 'system' not in messages | map(attribute='role') %}"
        f"{{% set messages = [{system!r}] + messages %}}{{% endif %}}{handler.CHAT_FORMAT}"
    )
