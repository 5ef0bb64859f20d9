"""The load-time scheduler: a file, the installed plugins and the options make a plan.

Planning reads no weight and allocates nothing.
"""

import functools
import warnings
from dataclasses import dataclass

from .. import nn
from ..config import host
from ..config.options import MAX_CONTEXT, LoadOptions
from ..errors import LlamaloomError, LlamaloomWarning, PluginError
from ..ggml.buffers import repacking_buffer_type
from ..ggml.devices import Device
from ..hookspecs import Tokenizer
from ..modelfile import ModelFile, Vocabulary
from ..plugins import Plugins
from .attention import FlashAttention, MaskedAttention, PlainAttention
from .backends import find_cpu
from .binding import architecture_name, bind_model
from .weights import Placement

_MOST_THREADS = 512  # ggml's limit.
_LEAST_FITTED_CONTEXT = 4096


@dataclass(frozen=True)
class Plan:
    architecture: str
    model: nn.Model
    backend: str
    device: Device
    placements: dict[nn.Weight, Placement]
    attention: MaskedAttention
    context: int
    """The tokens that the KV pool holds, over all sequences."""
    batch: int
    """The most tokens in one step."""
    threads: int
    batch_threads: int
    lock: bool


def make_tokenizer(file: ModelFile, plugins: Plugins) -> Tokenizer:
    vocabulary = Vocabulary(file.metadata, source=str(file.path))
    try:
        tokenizer_type = plugins.tokenizers.load(vocabulary.algorithm)
    except PluginError as error:
        raise PluginError(f"{file.path} cannot be run. {error}") from error
    try:
        return tokenizer_type(vocabulary)
    except LlamaloomError:
        raise
    except Exception as error:
        raise plugins.tokenizers.broken(vocabulary.algorithm, error) from error


def make_plan(file: ModelFile, plugins: Plugins, options: LoadOptions) -> Plan:
    model = bind_model(file, plugins, options.config_overrides())
    backend_name, backend, device = find_cpu(plugins)
    if options.n_gpu_layers:
        _warn(f"n_gpu_layers is {options.n_gpu_layers}, but GPUs are not supported yet: using CPU.")
    flash = backend.flash_attention if options.flash_attn is None else options.flash_attn
    attention = FlashAttention() if flash else PlainAttention()
    threads = _threads(options.n_threads, host.default_threads())
    return Plan(
        architecture=architecture_name(file),
        model=model,
        backend=backend_name,
        device=device,
        placements=_place_weights(model, file, device, options),
        attention=attention,
        context=options.n_ctx or _fit_context(model, file, attention),
        batch=min(options.n_batch, options.n_ubatch),
        threads=threads,
        batch_threads=_threads(options.n_threads_batch, threads),
        lock=options.use_mlock,
    )


def _place_weights(
    model: nn.Model, file: ModelFile, device: Device, options: LoadOptions
) -> dict[nn.Weight, Placement]:
    # A repacked matrix serves products alone, so a tied embedding keeps the file's layout as well.
    in_products = {layer.weight for layer in model.layers_of(nn.Linear)}
    repacking = functools.cache(functools.partial(repacking_buffer_type, device))
    placements = {}
    for _, weight in model.weights():
        tensor = file.tensors[weight.name]
        repack = options.repack and weight in in_products
        buffer_type = repacking(tensor.type, weight.shape) if repack else None
        # Touching a small tensor in the file would map its repacked neighbours in again.
        mapped = options.use_mmap and buffer_type is None and len(weight.shape) > 1
        placements[weight] = Placement(tensor, weight.shape, mapped, buffer_type)
    return placements


def _fit_context(model: nn.Model, file: ModelFile, attention: MaskedAttention) -> int:
    """The model's own context, or what fits in the memory that the weights leave."""
    context = min(int(model.config.context_length), MAX_CONTEXT)
    available = host.available_memory()
    if available is None:
        return context
    spare = available - sum(tensor.nbytes for tensor in file.tensors.values())
    per_token = sum(map(attention.bytes_per_token, model.layers_of(nn.Attention)))
    return min(context, max(_LEAST_FITTED_CONTEXT, int(0.8 * spare) // max(per_token, 1)))


def _threads(asked: int, default: int) -> int:
    most = min(len(host.usable_cpus()), _MOST_THREADS)
    if asked > most:
        # ggml's threads spin at barriers, so one that has no CPU stalls all for a time slice.
        _warn(f"{asked} threads were asked for, but there are CPUs for {most}: using {most}.")
    return min(asked if asked > 0 else default, most)


def _warn(message: str) -> None:
    warnings.warn(message, LlamaloomWarning, stacklevel=2)
