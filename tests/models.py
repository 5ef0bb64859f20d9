"""Makes, edits and runs model files for tests."""

from contextlib import closing

import gguf
import numpy as np

from llamaloom.config.options import LoadOptions
from llamaloom.convert import convert_checkpoint
from llamaloom.engine.model import LoadedModel
from llamaloom.ggml.types import TYPES_BY_NAME, quantize
from llamaloom.memory import Batch
from llamaloom.nn import interleave_halves
from tests.checkpoints import save_checkpoint

PATHS = {
    "own kernels": {},
    "own products": {"flash_attn": False},
    "own attention": {"repack": False},
    "ggml flash": {"kernels": False, "flash_attn": True},
    "ggml plain": {"kernels": False, "flash_attn": False},
}
"""The options that select each way to run a model."""


def converted(folder, output, quant="F32"):
    convert_checkpoint(folder, output, quant=quant)
    return output


def rewritten(source, output, *, keys=None, tensors=None, shard_tensors=0, alignment=None):
    """A copy made with the gguf package. None removes a key or tensor.

    A tensor is an array, or its bytes by row and their type.
    """
    reader = gguf.GGUFReader(source)
    fields = {name: f for name, f in reader.fields.items() if not name.startswith("GGUF.")}
    keys = dict(keys or {})
    architecture = keys.pop("general.architecture", fields.pop("general.architecture").contents())
    writer = gguf.GGUFWriter(output, architecture, split_max_tensors=shard_tensors)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, field in fields.items():
        if name not in keys:
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    kept = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, value in (kept | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return output


def save_mixtral(folder, **sizes):
    """transformers' model, and its weights in a GGUF file that is otherwise a dense model's."""
    model = save_checkpoint(folder / "sparse", "mixtral", num_local_experts=5, **sizes)
    save_checkpoint(folder / "dense", **sizes)
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {}
    for name, weight in weights.items():
        layer = "blk." + name.split(".")[2] if ".layers." in name else ""
        if name.endswith("gate_up_proj"):
            for part, values in zip(("gate", "up"), np.split(weight, 2, axis=1), strict=True):
                tensors[f"{layer}.ffn_{part}_exps.weight"] = np.ascontiguousarray(values)
            tensors |= {f"{layer}.ffn_{part}.weight": None for part in ("gate", "up", "down")}
        elif name.endswith("experts.down_proj"):
            tensors[f"{layer}.ffn_down_exps.weight"] = weight
        elif name.endswith("gate.weight"):
            tensors[f"{layer}.ffn_gate_inp.weight"] = weight
        else:
            rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
            values = interleave_halves(weight, model.config.head_dim) if rotated else weight
            tensors[names.get_name(name, try_suffixes=[".weight"])] = values
    keys = {
        "llama.expert_count": 5,
        "llama.expert_used_count": model.config.num_experts_per_tok,
        "llama.rope.freq_base": float(model.config.rope_parameters["rope_theta"]),
        "llama.attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
    }
    dense = converted(folder / "dense", folder / "dense.gguf")
    return model, rewritten(dense, folder / "mixtral.gguf", keys=keys, tensors=tensors)


def requantized(source, output, choose):
    """A copy whose matrices have the types that `choose` names, given each tensor's name."""
    tensors = {}
    for tensor in gguf.GGUFReader(source).tensors:
        if tensor.data.ndim > 1:
            kind = TYPES_BY_NAME[choose(tensor.name)]
            tensors[tensor.name] = quantize(tensor.data, kind), gguf.GGMLQuantizationType(kind.id)
    return rewritten(source, output, tensors=tensors)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def loaded(path, **options):
    return closing(LoadedModel(path, LoadOptions(**options)))


def run(model, tokens, *, chunk=None, sequence=0):
    """Add tokens to a sequence, `chunk` at a time, and return the logits of each."""
    rows = []
    for start in range(0, len(tokens), chunk or len(tokens)):
        part = tokens[start : start + (chunk or len(tokens))]
        first = model.runner.pages.length(sequence)
        positions = range(first, first + len(part))
        rows.append(
            model.runner.run(Batch(part, positions, [sequence] * len(part), range(len(part))))
        )
    return np.concatenate(rows)


def logits_of(path, tokens, *, chunk=None, **options):
    with loaded(path, **options) as model:
        return run(model, tokens, chunk=chunk)


def random_tokens(count, *, seed=0, below=300):
    return np.random.default_rng(seed).integers(below, size=count).tolist()


def first_logits(model, prompt):
    """Those that a `Llama` or an `Engine` samples its first token from."""
    seen = []
    generate = model if callable(model) else model.generate
    generate(prompt, max_tokens=1, logits_processor=lambda _, row: seen.append(row.copy()) or row)
    return seen[0]


def force(tokens):
    """A logits processor that makes the model say these tokens."""
    remaining = iter(tokens)

    def processor(_, logits):
        logits[next(remaining)] = 1e9
        return logits

    return processor
