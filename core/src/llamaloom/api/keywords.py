"""The keywords of `Engine` and its methods as types, for editors and type checkers.

The option models in `config` and the samplers declare and validate them. These types add the other
forms that their validators read, and tests/api/test_keywords.py holds the two together.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..config.options import CacheType
from ..engine.requests.pooling_request import Pooling
from .callbacks import SomeCallbacks

_Path = str | os.PathLike[str]
_Names = str | Sequence[str]
_ScaledFiles = _Path | Sequence[Any] | Mapping[Any, Any] | None


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineOptions`."""

    n_gpu_layers: int | Literal["all", "auto"]
    device: _Names | None
    backends: _Names | None
    rpc: _Names | None
    split_mode: Literal["none", "layer", "row", "tensor"]
    tensor_split: str | Sequence[float] | None
    main_gpu: int
    override_tensor: _Names | Mapping[str, str]
    n_cpu_moe: int
    cpu_moe: bool
    offload_kqv: bool
    op_offload: bool | None
    fit_target: int | None

    lora: _ScaledFiles
    lora_scale: float
    lora_init_without_apply: bool
    control_vector: _ScaledFiles
    control_vector_layer_range: tuple[int, int] | None

    plugins: Sequence[str]
    tokenizer: str | None
    n_ctx: int
    n_parallel: int
    max_queue: int
    cache_ram: int
    overlap: bool | None
    n_batch: int
    n_ubatch: int
    n_threads: int
    n_threads_batch: int
    flash_attn: bool | None
    kv_rows: bool
    attention: Literal["causal", "non-causal"] | None
    swa_full: bool
    kernels: bool
    cache_type_k: CacheType
    cache_type_v: CacheType
    shards: _Path | Sequence[_Path] | None
    use_mmap: bool
    use_mlock: bool
    check_tensors: bool
    numa: Literal["distribute", "isolate", "numactl"] | None
    repack: bool
    expand_weights: bool | None
    expert_cache: int | None
    kv_overrides: Mapping[str, bool | int | float | str]
    rope_scaling: Literal["none", "linear", "yarn"] | None
    rope_freq_base: float
    rope_freq_scale: float
    yarn_orig_ctx: int
    yarn_ext_factor: float
    yarn_attn_factor: float
    yarn_beta_fast: float
    yarn_beta_slow: float

    draft_model: _Path | Callable[..., Any] | None
    drafters: Sequence[str]
    draft_max: int
    lookup: bool | None
    mtp: bool | None
    lookup_cache_static: _Path | None
    draft_gpu_layers: int | Literal["all", "auto"] | None
    draft_device: str | None
    draft_ctx: int

    mmproj: _Path | None
    optional_mmproj: _Path | None
    mmproj_auto: bool
    mmproj_offload: bool
    image_min_tokens: int
    image_max_tokens: int

    cache_dir: _Path | None
    cache_disk: int


class _TemplateKeywords(TypedDict, total=False):
    reasoning: bool | None
    reasoning_budget: int | None
    reasoning_effort: str | None
    reasoning_format: Literal["auto", "deepseek", "none"] | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    parse_special: bool | None


class ConfigKeywords(EngineKeywords, _TemplateKeywords, total=False):
    """The keys of a model's table in a TOML file."""

    alias: _Names
    chat_template: str | None
    chat_template_file: str | None
    prefill_assistant: bool
    pooling: Pooling | None
    embd_normalize: int
    spm_infill: bool


class PromptKeywords(_TemplateKeywords, total=False):
    """What shapes a chat's prompt: `system`, and the fields of `ChatOptions`."""

    system: str | None
    tools: Sequence[Any] | None
    tool_choice: Literal["auto", "required", "none"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    tool_format: str | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


class GenerateKeywords(TypedDict, total=False):
    """The fields of `RequestOptions` and of our samplers. `n` decides a method's overload."""

    max_tokens: int | None
    max_completion_tokens: int | None
    seed: int | None
    stop: _Names | None
    samplers: _Names | None
    min_keep: int | None
    context_shift: bool | None
    keep: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    lora: int | _ScaledFiles
    draft_max: int | None
    images: Any
    logits_processor: SomeCallbacks
    stopping_criteria: SomeCallbacks

    grammar: Any
    json_schema: Any
    response_format: Any
    regex: str | re.Pattern[str] | None
    choices: Sequence[str] | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    greedy: bool | None
    logit_bias: Mapping[Any, float] | None
    min_tokens: int | None
    ignore_eos: bool | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repeat_last_n: int | None
    penalize_nl: bool | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    top_n_sigma: float | None
    tfs_z: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    mirostat_mode: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    adaptive_target: float | None
    adaptive_decay: float | None


class ChatKeywords(GenerateKeywords, PromptKeywords, total=False):
    """All the options of a chat, with OpenAI's older names."""

    functions: Sequence[Any] | None
    function_call: str | Mapping[str, Any] | None
