"""The options of loading a model and of one generation. Each is declared here, once."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from .adapters import AdapterOptions, Selection, read_selection
from .base import Options, option

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
MAX_CONTEXT = 1 << 30
_WORDS = ("temp", "typ", "tfs")  # Names of stages that their letters could spell.
_RANDOM_SEEDS = (-1, 0xFFFFFFFF)


def split_paths(value: Any) -> Any:
    """One path or several, as a list. A text may hold several with commas, as in a flag."""
    given = [value] if isinstance(value, str | os.PathLike) else [] if value is None else value
    if not isinstance(given, list | tuple):
        return value
    parts = (one.split(",") if isinstance(one, str) else [one] for one in given)
    return [os.fspath(p) if isinstance(p, os.PathLike) else p for part in parts for p in part]


class DeviceOptions(Options):
    """The options that place a model on devices. A list may also be one text, as in a flag."""

    n_gpu_layers: int | Literal["all", "auto"] = option(
        "auto",
        "-ngl --gpu-layers --n-gpu-layers",
        "last layers to put on GPUs, of which the output is one; auto is as many as fit",
        metavar="N|all|auto",
    )
    device: list[str] = option(
        [], "-dev --device", "devices to use, or none; by default every GPU", metavar="NAME,..."
    )
    backends: list[str] = option(
        [],
        "--backend",
        "backends that must run; no other but the CPU's is used",
        metavar="NAME,...",
    )
    rpc: list[str] = option(
        [], "--rpc", "RPC workers whose devices to add", metavar="HOST:PORT,..."
    )
    split_mode: Literal["none", "layer", "row", "tensor"] = option(
        "layer",
        "-sm --split-mode",
        "how to split among GPUs; row is untested, and tensor untested on real GPUs",
    )
    tensor_split: list[Annotated[float, Field(ge=0, le=1e15)]] = option(
        [], "-ts --tensor-split", "each GPU's share; by default its free memory", metavar="N,..."
    )
    main_gpu: int = option(
        0, "-mg --main-gpu", "index of the GPU that takes what is not split", ge=0
    )
    override_tensor: dict[str, str] = option(
        {},
        "-ot --override-tensor",
        "place the weights whose names match a regular expression on a device",
        metavar="PATTERN=DEVICE,...",
    )
    n_cpu_moe: int = option(
        0, "-ncmoe --n-cpu-moe", "first layers whose experts stay on the CPU", ge=0
    )
    cpu_moe: bool = option(False, "-cmoe --cpu-moe", "keep all experts on the CPU")
    offload_kqv: bool = option(
        True, "-kvo --kv-offload", "keep a layer's KV cache on its GPU", off="-nkvo"
    )
    op_offload: bool | None = option(
        None,
        "--op-offload",
        "send large batches to a GPU for the weights on the CPU; auto chooses for each weight",
        off="--no-op-offload",
    )
    fit_target: int | None = option(
        None,
        "-fitt --fit-target",
        "MiB that fitting leaves free on each GPU (default: a tenth, up to 1024)",
        ge=0,
    )

    @field_validator("n_gpu_layers", mode="wrap")
    @classmethod
    def _negative_is_all(cls, value: Any, read: Any) -> Any:
        try:
            layers = read(value)
        except ValueError:
            raise ValueError("should be a whole number, 'all' or 'auto'") from None
        return "all" if isinstance(layers, int) and layers < 0 else layers

    @field_validator("device", "backends", "rpc", "tensor_split", mode="before")
    @classmethod
    def _split_texts(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return []
        parts = [value] if isinstance(value, str) else value
        if not (isinstance(parts, list | tuple) and all(isinstance(p, str) for p in parts)):
            return value
        separator = "," if info.field_name == "rpc" else "[,/]"  # llama-bench writes A/B.
        return [piece.strip() for part in parts for piece in re.split(separator, part)]

    @field_validator("override_tensor", mode="before")
    @classmethod
    def _read_overrides(cls, value: Any) -> Any:
        parts = [value] if isinstance(value, str) else value
        if isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts):
            value = {}
            # A pattern may hold commas, and a device's name does not.
            for pair in re.findall(r"[^=]*=[^,]*,?|.+", ",".join(parts)):
                pattern, _, device = pair.removesuffix(",").partition("=")
                if not (pattern and device):
                    raise ValueError(f"{pair!r} is not PATTERN=DEVICE, like exps=CPU")
                value.setdefault(pattern, device.strip())
        for pattern in value if isinstance(value, Mapping) else ():
            try:
                re.compile(str(pattern))
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"{pattern!r:.80} is no regular expression: {error}") from None
        return value


SERVING_OPTIONS = ("n_parallel", "max_queue", "cache_ram")
"""The options for loading that mean nothing to one sequence."""


class LoadOptions(AdapterOptions, DeviceOptions):
    """The options of loading a model: KV cache, batch sizes, threads and RoPE."""

    plugins: list[str] = option(
        [],
        "--plugin",
        "a distribution that must be installed, and that wins where two register one name",
        metavar="NAME[==VERSION]",
    )
    tokenizer: str | None = option(
        None, "--tokenizer", "a tokenizer plugin, in place of the model's", metavar="NAME"
    )
    n_ctx: int = option(
        0,
        "-c --ctx-size",
        "KV cache size in tokens, for all requests; 0 gives each the model's context, if it fits",
        ge=0,
        le=MAX_CONTEXT,
    )
    n_parallel: int = option(
        16, "-np --parallel", "slots: requests that run at once", gt=0, le=4096
    )
    max_queue: int = option(4096, "--max-queue", "requests that may wait in the queue", ge=0)
    cache_ram: int = option(
        2048, "-cram --cache-ram", "MiB for the prefix cache of finished requests", ge=0
    )
    overlap: bool | None = option(
        None,
        "--overlap",
        "prepare the next step while the device computes; auto is on if GPUs have every layer",
        off="--no-overlap",
    )
    n_batch: int = option(2048, "-b --batch-size", "upper limit for -ub", gt=0)
    n_ubatch: int = option(512, "-ub --ubatch-size", "most tokens in a forward pass", gt=0)
    n_threads: int = option(
        0, "-t --threads", "threads; 0 or -1 is one per free physical core", ge=-1
    )
    n_threads_batch: int = option(
        0, "-tb --threads-batch", "threads for prefill; 0 or -1 is the same as -t", ge=-1
    )
    flash_attn: bool | None = option(
        None,
        "-fa --flash-attn",
        "use flash attention; auto takes whichever is faster",
        off="--no-flash-attn",
    )
    kv_rows: bool = option(
        True, "--kv-rows", "flash attention reads only a step's own KV cells, where a device can"
    )
    attention: Literal["causal", "non-causal"] | None = option(
        None, "--attention", "the attention mask, in place of the model's"
    )
    swa_full: bool = option(
        False,
        "--swa-full",
        "keep a full KV cache in sliding window layers, so any prefix can be reused",
    )
    kernels: bool = option(
        True, "--kernels", "use the backend's own kernels: faster than ggml's, and batch-invariant"
    )
    cache_type_k: CacheType = option(
        "f16", "-ctk --cache-type-k --type-k", "type of the KV cache's keys"
    )
    cache_type_v: CacheType = option(
        "f16", "-ctv --cache-type-v --type-v", "type of the KV cache's values"
    )
    shards: list[str] = option(
        [],
        "--shard --ple",
        "further GGUF files with tensors of the model, such as its per-layer embeddings",
        metavar="PATH,...",
    )
    use_mmap: bool = option(True, "--mmap", "memory-map the weights that are not repacked")
    use_mlock: bool = option(False, "--mlock", "keep the weights from being swapped out")
    check_tensors: bool = option(
        False, "--check-tensors", "look through the weights for NaN and invalid blocks"
    )
    numa: Literal["distribute", "isolate", "numactl"] | None = option(
        None, "--numa", "how the process's threads are tied to NUMA nodes"
    )
    repack: bool = option(True, "--repack", "repack weights at load for faster matmuls", off="-nr")
    expand_weights: bool | None = option(
        None,
        "--expand-weights",
        "give IQ1 to IQ3 weights up to 60% more memory, for speed; auto does if memory is ample",
    )
    expert_cache: int | None = option(
        None,
        "--expert-cache",
        "MiB for the experts on the CPU; the others are streamed from the file",
        ge=0,
    )
    kv_overrides: dict[str, bool | int | float | str] = option(
        {}, "--override-kv", "replace a metadata value; TYPE is int, float, bool or str"
    )
    rope_scaling: Literal["none", "linear", "yarn"] | None = option(
        None, "--rope-scaling", "RoPE scaling method, in place of the model's"
    )
    rope_freq_base: float = option(0.0, "--rope-freq-base", "RoPE base; 0 is the model's", ge=0)
    rope_freq_scale: float = option(
        0.0, "--rope-freq-scale", "stretches the context by 1/N; 0 is the model's", ge=0
    )
    yarn_orig_ctx: int = option(
        0, "--yarn-orig-ctx", "YaRN: trained context; 0 is the model's", ge=0
    )
    yarn_ext_factor: float = option(-1.0, "--yarn-ext-factor", "YaRN: mix; -1 is the model's")
    yarn_attn_factor: float = option(-1.0, "--yarn-attn-factor", "YaRN: scale; -1 is the model's")
    yarn_beta_fast: float = option(-1.0, "--yarn-beta-fast", "YaRN: beta; -1 is the model's")
    yarn_beta_slow: float = option(-1.0, "--yarn-beta-slow", "YaRN: alpha; -1 is the model's")

    _split_shards = field_validator("shards", mode="before")(split_paths)

    def asks_for_drafts(self) -> bool:
        """Whether the plan must leave room for draft tokens. Only `EngineOptions` can ask."""
        return False

    def config_overrides(self) -> dict[str, Any]:
        """The architecture's keys that these options replace."""
        numbers = {
            "rope.freq_base": self.rope_freq_base or -1,
            "rope.scaling.factor": 1 / (self.rope_freq_scale or -1),
            "rope.scaling.original_context_length": self.yarn_orig_ctx or -1,
            "rope.scaling.yarn_ext_factor": self.yarn_ext_factor,
            "rope.scaling.attn_factor": self.yarn_attn_factor,
            "rope.scaling.yarn_beta_fast": self.yarn_beta_fast,
            "rope.scaling.yarn_beta_slow": self.yarn_beta_slow,
        }
        keys: dict[str, Any] = {"rope.scaling.type": self.rope_scaling} if self.rope_scaling else {}
        if self.attention:
            keys["attention.causal"] = self.attention == "causal"
        return keys | {key: value for key, value in numbers.items() if value >= 0}


class GenerationOptions(Options):
    """The options of a generation that belong to no sampler stage."""

    max_tokens: int = option(
        -1,
        "-n --predict --n-predict",
        "most tokens to generate; -1 is no limit, and -2 ends at a full context without a shift",
        ge=-2,
    )
    seed: int | None = option(None, "-s --seed", "random seed; -1 is a new one each time", ge=-1)
    stop: list[str] = option([], "-r --reverse-prompt --stop", "stop before this text")
    samplers: list[str] | None = option(
        None,
        "--samplers --sampling-seq --sampler-seq",
        "the samplers, in order, by name or by llama.cpp's letters: top_k;temperature or kt",
        metavar="A;B;...",
        max_length=64,
    )
    min_keep: int = option(
        0,
        "--min-keep",
        "fewest tokens that top-p, min-p, typical, tail-free and XTC leave",
        ge=0,
        le=MAX_CONTEXT,
    )
    context_shift: bool = option(
        False, "--context-shift", "when the context is full, drop its older half and continue"
    )
    keep: int = option(
        0, "--keep", "first tokens that a shift keeps, beside BOS; -1 is the whole prompt", ge=-1
    )

    @field_validator("samplers", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        parts = [value] if isinstance(value, str) else value
        if not (isinstance(parts, list | tuple) and all(isinstance(p, str) for p in parts)):
            return value
        if len(parts) == 1 and re.fullmatch("[edskfypmxt]+", parts[0]) and parts[0] not in _WORDS:
            return list(parts[0])
        return [name for part in parts for name in re.split(r"[;,\s]+", part) if name]

    @field_validator("stop", mode="before")
    @classmethod
    def _one_text_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("seed")
    @classmethod
    def _random_is_none(cls, seed: int | None) -> int | None:
        return None if seed in _RANDOM_SEEDS else seed

    @model_validator(mode="after")
    def _keep_needs_a_shift(self) -> "GenerationOptions":
        if self.keep and not self.context_shift:
            raise ValueError("keep has no effect without context_shift")
        return self


class RequestOptions(GenerationOptions):
    """A request's options: the generation's, plus those that have no CLI flag."""

    n: int = Field(1, gt=0, le=4096, description="completions for each prompt")
    logprobs: int | None = Field(
        None, ge=0, description="give each token's log-probability, and this many of the likeliest"
    )
    prompt_logprobs: int | None = Field(None, ge=0, description="the same for the prompt")
    lora: Selection | None = Field(
        None, description="each adapter's scale, by its index or path; the others are off"
    )
    draft_max: int | None = Field(None, ge=0, description="a lower limit on draft tokens")

    _read_selection = field_validator("lora", mode="before")(read_selection)
