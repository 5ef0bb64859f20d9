"""Measures speed by llama-bench's method: random tokens, one warm-up, no sampling."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...convert.quantize.quant_types import QUANTS
from ...engine.model import LoadedModel
from ...errors import UnsupportedError
from ...memory import PAGE_SIZE, Batch
from ...runtime.attention.masked import PlainAttention
from ...runtime.attention.paged import PagedAttentionBackend
from ...runtime.runner import ModelRunner

_START, _TIMED = 0, 1  # Sequences.
_READ_ONLY_TYPES = {39: "NVFP4"}  # Values of general.file_type that we do not quantize to.


@dataclass(frozen=True)
class BenchCase:
    """One benchmark case: a prefill and then decode steps, after `depth` untimed tokens."""

    prompt: int
    generate: int
    depth: int

    @property
    def name(self) -> str:
        sizes = ("pp", self.prompt), ("tg", self.generate)
        kind = "+".join(f"{name}{size}" for name, size in sizes if size)
        return f"{kind} @ d{self.depth}" if self.depth else kind

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.generate

    @property
    def room(self) -> int:
        """Each repetition starts from a copy of the last page."""
        return self.context + PAGE_SIZE


def run_test(
    model: LoadedModel, test: BenchCase, *, repetitions: int, warm_up: bool = True
) -> dict[str, Any]:
    """The result, under llama-bench's field names where it has them."""
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=test.context).tolist()
    model.require("logits")
    if model.runner.plan.model.is_encoder_decoder:
        raise UnsupportedError(
            "bench times one stack of layers, and this model has two. Use batched-bench."
        )
    pages = model.runner.pages
    pages.truncate(_START, 0)
    _extend(model.runner, _START, tokens[: test.depth])
    samples = []
    for repetition in range(-warm_up, repetitions):
        pages.adopt(_TIMED, pages.prefix(_START))
        rest = tokens[test.depth :]
        parts = [rest[: test.prompt], *([token] for token in rest[test.prompt :])]
        started = time.perf_counter_ns()
        for part in parts[: 2 if repetition < 0 else None]:
            _extend(model.runner, _TIMED, part)
        samples.append(time.perf_counter_ns() - started)
    pages.truncate(_TIMED, 0)
    samples = samples[-repetitions:]
    rates = [1e9 * (test.prompt + test.generate) / sample for sample in samples]

    plan, tensors = model.runner.plan, model.file.tensors.values()
    return {
        "cpu_info": plan.cpu.description,
        "gpu_info": ", ".join(gpu.description for gpu in plan.usage() if not gpu.is_cpu),
        "backends": ",".join(device.name for device in plan.devices[:-1] or plan.devices),
        "n_gpu_layers": sum(not home.is_cpu for home in plan.weights.layer_devices),
        "model_filename": str(model.file.path),
        "model_type": f"{plan.model.architecture} {_file_type(model)}".strip(),
        "model_size": sum(tensor.nbytes for tensor in tensors),
        "model_n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "n_ubatch": plan.max_batch_tokens,
        "n_threads": plan.threads.prefill if test.prompt > 1 else plan.threads.decode,
        "flash_attn": not isinstance(plan.kv_cache.attention, PlainAttention),
        "type_k": plan.kv_cache.attention.key_type.name.lower(),
        "type_v": plan.kv_cache.attention.value_type.name.lower(),
        "own_products": any(placement.panel for placement in plan.weights.placements.values()),
        "own_attention": isinstance(plan.kv_cache.attention, PagedAttentionBackend),
        "test": test.name,
        "n_prompt": test.prompt,
        "n_gen": test.generate,
        "n_depth": test.depth,
        "avg_ns": round(statistics.mean(samples)),
        "stddev_ns": round(_deviation(samples)),
        "avg_ts": statistics.mean(rates),
        "stddev_ts": _deviation(rates),
        "samples_ns": samples,
        "samples_ts": rates,
    }


def _extend(runner: ModelRunner, sequence: int, tokens: list[int]) -> None:
    for start in range(0, len(tokens), runner.plan.max_batch_tokens):
        chunk, first = (
            tokens[start : start + runner.plan.max_batch_tokens],
            runner.pages.length(sequence),
        )
        last = [len(chunk) - 1] if start + len(chunk) == len(tokens) else []
        runner.run(Batch(chunk, range(first, first + len(chunk)), [sequence] * len(chunk), last))


def _deviation(values: list[int] | list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def _file_type(model: LoadedModel) -> str:
    names = {quant.file_type: name for name, quant in QUANTS.items()} | _READ_ONLY_TYPES
    return names.get(model.file.metadata.get("general.file_type", -1), "")
