"""Plans a vision encoder (an mmproj file), as a model that has no KV cache."""

from ...config.engine import EngineOptions
from ...errors import InputError, ModelFileError
from ...modelfile import ModelFile
from ...plugins import Plugins
from ..definition import ModelDefinition
from ..graph.tracing import ModelSignature
from ..loading.model_loader import bind_encoder
from .auto_fit import OffloadChoice
from .devices import Machine
from .partition import divide
from .placement import Placer
from .plan import KVCachePlan, ModelTraits, Notes, Plan
from .scheduler import PlannedModel

_MAX_TOKENS = 1 << 16
_LANGUAGE_MODEL_ONLY = {"override_tensor": {}, "cache_type_k": "f16", "cache_type_v": "f16"}


def plan_encoder(
    file: ModelFile, plugins: Plugins, machine: Machine, options: EngineOptions
) -> PlannedModel:
    """Put the whole encoder on the main GPU of the language model's `machine`, or on the CPU."""
    least, most = options.image_min_tokens, options.image_max_tokens
    if not least <= (most or least) <= _MAX_TOKENS // 2:
        raise InputError(
            f"--image-min-tokens is {least} and --image-max-tokens is {most}. They must be in "
            f"this order, and at most {_MAX_TOKENS // 2}."
        )
    encoder = bind_encoder(file, plugins)
    if least or most:
        encoder.limit_tokens(least, most)
    if encoder.most_tokens > _MAX_TOKENS:
        raise ModelFileError(
            f"{file.path} gives up to {encoder.most_tokens:,} tokens for a tile, and the limit is "
            f"{_MAX_TOKENS:,}. Set --image-max-tokens, or use another file."
        )
    offloads = machine.gpus and options.mmproj_offload and options.n_gpu_layers != 0
    gpu, parts = machine.main_gpu(options) if offloads else None, divide(encoder)
    options = options.model_copy(update=_LANGUAGE_MODEL_ONLY)
    placer = Placer(file, parts, machine, options, row_shares={})
    weights, refusals = placer.place(OffloadChoice((gpu,) * len(parts.layers), 0, 0), None, {})
    plan = Plan(
        model=ModelTraits(encoder.projector_type, encoder.config, causal=False),
        signature=ModelSignature(
            {"embeddings": (encoder.depth * encoder.config.output_width,)}, {}
        ),
        weights=weights,
        kv_cache=KVCachePlan(placer.attention(gpu or machine.cpu, False)),
        cpu=machine.cpu,
        threads=placer.threads._replace(decode=placer.threads.prefill, numa=None),
        context=encoder.most_tokens,
        max_batch_tokens=encoder.most_tokens,
        notes=Notes(warnings=list(dict.fromkeys(refusals))),
    )
    return PlannedModel(ModelDefinition(encoder), machine, plan)
