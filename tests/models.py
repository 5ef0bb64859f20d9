"""Makes, edits and runs model files for tests."""

from contextlib import closing

import gguf
import numpy as np

from llamaloom.config.options import LoadOptions
from llamaloom.convert.hf.checkpoint import convert_checkpoint
from llamaloom.engine.model import LoadedModel
from llamaloom.ggml.types import TYPES, TYPES_BY_NAME, quantize
from llamaloom.memory import Batch

PATHS = {
    "own kernels": {},
    "own products": {"flash_attn": False},
    "own attention": {"repack": False},
    "ggml flash": {"kernels": False, "flash_attn": True},
    "ggml masked": {"kernels": False, "flash_attn": True, "kv_rows": False},
    "ggml plain": {"kernels": False, "flash_attn": False},
}
"""The options that select each way to run a model."""
TYPES_OF_GGUF = [kind for kind in TYPES.values() if kind.id in list(gguf.GGMLQuantizationType)]
"""A new ggml may have types that the gguf package has yet to learn."""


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
        if isinstance(value, gguf.ReaderField):
            writer.add_key_value(name, value.contents(), value.types[0], value.types[-1])
        elif isinstance(value, np.uint32):  # llama.cpp refuses a count of another type.
            writer.add_uint32(name, int(value))
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    kept = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, value in (kept | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return output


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


def with_one_weight_changed(source, target):
    """A copy in which one value differs, away from its tensor's start and middle."""
    tensor = max(gguf.GGUFReader(source).tensors, key=lambda one: one.n_bytes)
    data = bytearray(source.read_bytes())
    data[tensor.data_offset + tensor.n_bytes // 4 + 4] ^= 1
    target.write_bytes(data)
    return target
