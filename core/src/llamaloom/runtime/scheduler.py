"""The load-time scheduler: a file, the installed plugins and the options make a plan.

Planning reads no weight and allocates nothing.
"""

import functools
import warnings
from dataclasses import dataclass

from .. import nn
from ..config import host
from ..config.options import MAX_CONTEXT, LoadOptions
from ..errors import LlamaloomError, LlamaloomWarning, PluginError, UnsupportedError, did_you_mean
from ..ggml.buffers import repacking_buffer_type
from ..ggml.devices import Device
from ..ggml.types import TYPES_BY_NAME
from ..hookspecs import Backend, Tokenizer
from ..hookspecs.kernels import Products
from ..memory import PAGE_SIZE
from ..modelfile import ModelFile, Vocabulary
from ..plugins import Plugins
from .attention import Attention, whole_blocks
from .backends import find_cpu
from .binding import architecture_name, bind_model
from .masked import FlashAttention, PlainAttention
from .paged import OwnAttention
from .tracing import Survey, survey
from .weights import Placement

_MOST_THREADS = 512  # ggml's limit.
_LEAST_FITTED_CONTEXT = 4096
_LEAST_ENCODER_SLOTS = 2048  # Short texts fill their pages badly.
_MOST_KEPT_STATES = 256
# ggml's attention reads all of the pool up to the last page in use, kept pages included.
_MOST_KEPT_MASKED_PAGES = 256


@dataclass(frozen=True)
class Plan:
    architecture: str
    model: nn.Model
    backend: str
    device: Device
    placements: dict[nn.Weight, Placement]
    products: Products | None
    attention: Attention
    survey: Survey
    causal: bool
    """If not, a sequence must run in one step, and its start cannot be reused."""
    context: int
    """The most tokens in one sequence."""
    slots: int
    """The tokens that the pool holds, over all sequences."""
    parallel: int
    """The most sequences that run together."""
    states: int
    """The recurrent states that the pool holds. 0 if the model has none."""
    kept_pages: int
    """How many pages that no sequence uses may stay, for later prompts that start alike."""
    batch: int
    """The most tokens in one step."""
    threads: int
    batch_threads: int
    lock: bool
    numa: str | None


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
    _warn_of_idle_options(model, file, options)
    backend_name, backend, device = find_cpu(plugins)
    if options.n_gpu_layers:
        _warn(f"n_gpu_layers is {options.n_gpu_layers}, but GPUs are not supported yet: using CPU.")
    products = backend.products(device.features) if options.kernels and options.repack else None
    attention = _choose_attention(model, backend, device, options)
    threads = _threads(options.n_threads, host.default_threads())
    surveyed = survey(model)
    layers = model.layers_of(nn.Attention)
    causal = all(layer.causal for layer in layers)
    per_token = max(1, sum(map(attention.bytes_per_token, layers)))
    context, slots = _fit_context(model, file, per_token, options)
    context = min(context, surveyed.limits.get("positions", context))
    kept_pages = (options.cache_ram << 20) // (per_token * PAGE_SIZE)
    if not isinstance(attention, OwnAttention):
        kept_pages = min(kept_pages, _MOST_KEPT_MASKED_PAGES)
    return Plan(
        architecture=architecture_name(file),
        model=model,
        backend=backend_name,
        device=device,
        placements=_place_weights(model, file, device, products, options),
        products=products,
        attention=attention,
        survey=surveyed,
        causal=causal,
        context=context,
        slots=whole_blocks(slots if causal else max(slots, _LEAST_ENCODER_SLOTS)),
        parallel=options.n_parallel,
        states=_count_states(model, options),
        kept_pages=kept_pages,
        batch=min(options.n_batch, options.n_ubatch),
        threads=threads,
        batch_threads=_threads(options.n_threads_batch, threads),
        lock=options.use_mlock,
        numa=options.numa,
    )


def _warn_of_idle_options(model: nn.Model, file: ModelFile, options: LoadOptions) -> None:
    prefix, fields = architecture_name(file) + ".", type(model.config).model_fields.values()
    known = [prefix + str(field.alias) for field in fields]
    known += [prefix + key for key in model.config.old_keys]
    for key in options.kv_overrides:
        if key.startswith(prefix) and key not in known:
            _warn(
                f"The override of {key} has no effect: nothing reads it.{did_you_mean(key, known)}"
            )
    scaling = getattr(model.config, "rope_scaling", None)
    for key in options.config_overrides():
        if ("yarn" in key or "original_context" in key) and scaling != "yarn":
            _warn(f"The option for {key} has no effect without YaRN. Add --rope-scaling yarn.")
        elif key == "rope.scaling.factor" and scaling == "none" and options.rope_freq_scale != 1:
            _warn("rope_freq_scale has no effect without scaling. Add --rope-scaling linear.")


def _choose_attention(
    model: nn.Model, backend: Backend, device: Device, options: LoadOptions
) -> Attention:
    layers = model.layers_of(nn.Attention)
    types = [TYPES_BY_NAME[name.upper()] for name in (options.cache_type_k, options.cache_type_v)]
    for kind in types:
        if unfit := [layer.head_size for layer in layers if layer.head_size % kind.block]:
            raise UnsupportedError(
                f"{kind.name} KV memory needs heads of a multiple of {kind.block} values, and this "
                f"model's have {unfit[0]}. Use f16."
            )
    quantized_values = types[1].block > 1
    if options.flash_attn is False:
        if quantized_values:
            raise UnsupportedError(
                f"{types[1].name} values need flash attention. Leave -fa on auto, or use -ctv f16."
            )
        return PlainAttention(*types)
    own = backend.attention(device.features) if options.kernels else None
    if own and all(own.supports(layer, *types) for layer in layers):
        return OwnAttention(own, *types)
    flash = options.flash_attn or backend.flash_attention or quantized_values
    return (FlashAttention if flash else PlainAttention)(*types)


def _place_weights(
    model: nn.Model,
    file: ModelFile,
    device: Device,
    products: Products | None,
    options: LoadOptions,
) -> dict[nn.Weight, Placement]:
    multiplied = {layer.weight for layer in model.layers_of(nn.Linear)}
    multiplied |= {layer.weight for layer in model.layers_of(nn.Experts)}
    multiplied &= {weight for _, weight in model.weights()}  # Some are optional.
    # A tied embedding is looked up in the backend's own layout, but cannot be in ggml's.
    names = {weight.name for weight in multiplied}
    repacking = functools.cache(functools.partial(repacking_buffer_type, device))

    def place(weight: nn.Weight) -> Placement:
        tensor, shape = file.tensors[weight.name], weight.shape
        if weight.exact:
            # Touching a small tensor in the file would map its repacked neighbours in again.
            return Placement(tensor, shape, exact=True)
        if products and weight.name in names and products.packs(tensor.type):
            return Placement(tensor, shape, panel=products.panel)
        if options.repack and weight in multiplied and (layout := repacking(tensor.type, shape)):
            return Placement(tensor, shape, buffer_type=layout)
        return Placement(tensor, shape, mapped=options.use_mmap)

    return {weight: place(weight) for _, weight in model.weights()}


def _fit_context(
    model: nn.Model, file: ModelFile, per_token: int, options: LoadOptions
) -> tuple[int, int]:
    """The tokens of one sequence, and of all together.

    Unless told, each has the model's own context, as far as the memory that the weights leave goes.
    """
    if options.n_ctx:
        return options.n_ctx, options.n_ctx
    own = int(model.config.context_length)
    slots = min(own, MAX_CONTEXT)
    if (available := host.available_memory()) is not None:
        spare = available - sum(tensor.nbytes for tensor in file.tensors.values())
        fitting = max(_LEAST_FITTED_CONTEXT, int(0.8 * spare) // per_token)
        slots = min(own * options.n_parallel, MAX_CONTEXT, fitting)
    return min(own, slots), slots


def _count_states(model: nn.Model, options: LoadOptions) -> int:
    """An old and a new one for each running sequence, and some for the prefix cache."""
    size = 4 * sum(layer.state_size for layer in model.layers_of(nn.Recurrent))
    if not size:
        return 0
    return 2 * options.n_parallel + min(_MOST_KEPT_STATES, (options.cache_ram << 20) // size)


def _threads(asked: int, default: int) -> int:
    most = min(len(host.usable_cpus()), _MOST_THREADS)
    if asked > most:
        # ggml's threads spin at barriers, so one that has no CPU stalls all for a time slice.
        _warn(f"{asked} threads were asked for, but there are CPUs for {most}: using {most}.")
    return min(asked if asked > 0 else default, most)


def _warn(message: str) -> None:
    warnings.warn(message, LlamaloomWarning, stacklevel=2)
