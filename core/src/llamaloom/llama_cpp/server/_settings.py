"""The settings of llama-cpp-python's server, from flags, the environment and a config file."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ...config.validation import check_keys, validate
from ...errors import InputError, warn
from ...system.text import read_text

_Settings = TypeVar("_Settings", bound=BaseModel)
_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
_LISTS = ("tensor_split", "kv_overrides")
_OUR_OWN = ("allowed_origin", "allowed_host", "media_host")
_Json = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


class ModelSettings(BaseModel):
    """One model's settings. Most are the arguments of `Llama`."""

    model_config = _CONFIG

    model: str = Field(min_length=1, description="a GGUF file, or its name in hf_model_repo_id")
    model_alias: str | None = Field(None, description="its name in the API")
    hf_model_repo_id: str | None = Field(None, description="a Hugging Face repository")
    n_gpu_layers: int = Field(0, ge=-1, description="layers on the GPU; -1 is all")
    split_mode: int = 1
    main_gpu: int = 0
    tensor_split: Annotated[list[float] | None, _Json] = None
    rpc_servers: str | None = None
    vocab_only: bool = False
    use_mmap: bool = True
    use_mlock: bool = False
    numa: int | bool = False
    kv_overrides: Annotated[list[str], _Json] = Field([], description="each is KEY=TYPE:VALUE")
    seed: int = -1
    last_n_tokens_size: int = 64
    n_ctx: int = Field(2048, description="tokens in the KV cache; 0 is the model's context")
    n_batch: int = 512
    n_ubatch: int = 512
    n_threads: int = Field(0, ge=-1, description="-1 is one for each CPU")
    n_threads_batch: int = Field(0, ge=-1)
    rope_scaling_type: int = -1
    rope_freq_base: float = 0
    rope_freq_scale: float = 0
    yarn_ext_factor: float = -1
    yarn_attn_factor: float = 1
    yarn_beta_fast: float = 32
    yarn_beta_slow: float = 1
    yarn_orig_ctx: int = 0
    mul_mat_q: bool = True
    logits_all: bool = True
    embedding: bool = True
    offload_kqv: bool = True
    flash_attn: bool | None = None
    type_k: int | None = None
    type_v: int | None = None
    lora_base: str | None = None
    lora_path: str | None = None
    chat_format: str | None = Field(None, description="a format in place of the model's template")
    chat_template_kwargs: Annotated[dict[str, Any], _Json] = {}
    clip_model_path: str | None = Field(None, description="the vision encoder (mmproj)")
    hf_tokenizer_config_path: str | None = None
    hf_pretrained_model_name_or_path: str | None = None
    cache: bool = False
    cache_type: Literal["ram", "disk"] = "ram"
    cache_size: int = Field(2 << 30, gt=0, description="bytes")
    draft_model: Literal["prompt-lookup-decoding"] | None = None
    draft_model_num_pred_tokens: int = 10
    verbose: bool = Field(False, description="log GET requests and cache use")


class ServerSettings(BaseModel):
    """The server's settings. The last three are ours, to allow what the original always does."""

    model_config = _CONFIG

    host: str = "127.0.0.1"
    port: int = 8000
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    api_key: Any = Field(None, repr=False, description="a key that every request needs")
    interrupt_requests: bool = False
    disable_ping_events: bool = False
    root_path: str = ""
    allowed_origin: str | list[str] = Field([], description="origins that CORS allows, or *")
    allowed_host: str | list[str] = Field([], description="names that Host may have, or *")
    media_host: str | list[str] = Field([], description="hosts to fetch images from, or *")


_FIELDS = ModelSettings.model_fields | ServerSettings.model_fields


def read_settings(
    argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[ServerSettings, list[ModelSettings]]:
    """A flag overrides the file, and that the variables, except for HOST and PORT."""
    flags = vars(_parser().parse_args(argv))
    known = {*_FIELDS, "config_file"}.difference(_OUR_OWN)
    variables = {name.lower(): v for name, v in environment.items() if name.lower() in known}
    for name in "host", "port", "config_file":
        if name in variables and flags.setdefault(name, variables[name]) != variables[name]:
            warn(f"The variable {name.upper()} has no effect beside --{name}.")
    if not (path := flags.get("config_file")):
        if "model" not in (given := variables | flags):
            raise InputError("There is no model. Name one with --model, or give a --config_file.")
        return _checked(ServerSettings, given), [_checked(ModelSettings, given)]
    if flags.keys() & {"model", "model_alias"}:
        raise InputError(f"--model and --model_alias cannot go with a config file. Edit {path}.")
    document = _read_file(path)
    try:
        server = _table(document, [*ServerSettings.model_fields, "models"], "")
        if not (isinstance(listed := server.get("models"), list) and listed):
            raise InputError('It needs a list of models, as in "models": [{"model": "a.gguf"}].')
        models = []
        for index, model in enumerate(listed):
            table = _table(model, [*ModelSettings.model_fields], where := f"models[{index}].")
            models.append(_checked(ModelSettings, variables | table | flags, where))
        return _checked(ServerSettings, variables | server | flags), models
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m llamaloom.llama_cpp.server",
        description="Serve models with llama-cpp-python's settings. Each is also a variable, such "
        "as N_CTX, and a key of the config file. A switch takes true or false.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config_file", metavar="PATH", help="settings and models, JSON or YAML")
    for name, field in _FIELDS.items():
        dashed = [f"--{name.replace('_', '-')}"] if name in _OUR_OWN else []  # As errors spell it.
        nargs = "*" if name in _LISTS else None
        parser.add_argument(f"--{name}", *dashed, nargs=nargs, metavar="X", help=field.description)
    return parser


def _read_file(path: str) -> Any:
    text, is_yaml = read_text(path), path.lower().endswith((".yaml", ".yml"))
    try:
        return yaml.safe_load(text) if is_yaml else json.loads(text)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may be the key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {'YAML' if is_yaml else 'JSON'}: {error}.") from None


def _table(value: Any, known: Sequence[str], prefix: str) -> dict[str, Any]:
    """An object of the file. A null has the default."""
    if not isinstance(value, dict):
        raise InputError(f"{prefix.rstrip('.') or 'It'} should be an object of settings.")
    check_keys(map(str, value), known, prefix=prefix)
    return {key: item for key, item in value.items() if item is not None}


def _checked(kind: type[_Settings], given: Mapping[str, Any], prefix: str = "") -> _Settings:
    return validate(kind, {k: v for k, v in given.items() if k in kind.model_fields}, prefix=prefix)
