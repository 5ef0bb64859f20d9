"""`merge_lora`: merges LoRA adapters into a model's weights."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...config.adapters import AdapterOptions
from ...config.validation import PathName, checked, validate
from ...convert.gguf.metadata import open_model, read_metadata
from ...convert.gguf.output import within
from ...convert.gguf.tensors import OutputTensor, Rows, TensorSource, Values
from ...convert.gguf.writer import Destination, Written, make_shards, write_gguf
from ...convert.quantize.quant_plan import QuantPlan, apply_plan
from ...convert.quantize.quant_types import QUANTS, find_quant
from ...errors import InputError, ModelFileError, UnsupportedError
from ...ggml.types import F16, dequantize
from ...modelfile import ModelFile, TensorInfo
from ...modelfile.lora import EMBEDDING, LoraFile, is_flipped
from ...nn.layers import Scalable
from ...plugins import installed_plugins
from ...runtime.loading.model_loader import architecture_name, bind_model
from .convert import Threads

_OUTPUT = "output.weight"
_Scaled = tuple[LoraFile, float]


@checked
def merge_lora(
    model: PathName,
    lora: Any,
    output: PathName | None = None,
    quant: str | None = None,
    *,
    imatrix: PathName | None = None,
    dry_run: bool = False,
    threads: Threads = 0,
    progress: bool = False,
) -> Written:
    """Write a GGUF model with adapters added to its weights.

    `lora` is as for loading: a path, or a list of paths and (path, scale) pairs. Without `quant`,
    tensors keep their types, but quantized ones that change become F16.
    """
    if not (given := validate(AdapterOptions, {"lora": lora}).lora):
        raise InputError("There is nothing to merge. Name an adapter with --lora.")
    if imatrix and not quant:
        raise InputError("An importance matrix guides quantizing. Choose a type with --outtype.")
    matrix = Path(imatrix) if imatrix else None
    plan = QuantPlan(find_quant(quant), imatrix=matrix, requantize=True) if quant else None
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_model(model))
        if not file.tensors or str(file.metadata.get("general.type", "model")) != "model":
            raise InputError(f"{file.path} is not a model with weights. Pass the base with -m.")
        adapters = [
            (stack.enter_context(LoraFile(one.path)), 1.0 if one.scale is None else one.scale)
            for one in given
        ]
        tensors = _untied(file, {name for adapter, _ in adapters for name in adapter.pairs})
        changed = {name for adapter, scale in adapters if scale for name in adapter.pairs}
        folded = _weight_scales(file, changed)
        tensors = [tensor for tensor in tensors if tensor not in folded.values()]
        for adapter, _ in adapters:
            adapter.check(architecture_name(file), {t.name: t.shape for t in tensors})
            adapter.check_norms(file)
        sources = [
            _merged(_rescaled(file, tensor, folded.get(tensor.name)), adapters)
            for tensor in tensors
        ]

        inputs = [*file.files, *(path for one, _ in adapters for path in one.files)]
        path = within(output or Path(), f"ggml-lora-merged-{(quant or 'f16').lower()}.gguf")
        to = Destination(path, [*inputs, *filter(None, [matrix])], threads, progress, dry_run)
        keys: dict[str, Any] = read_metadata(file)
        if plan:
            keys, outputs = apply_plan(plan, sources, file.metadata, to, stored=keys)
        else:
            outputs = [OutputTensor(source, source.type) for source in sources]
            if any(new.type is not old.type for new, old in zip(sources, tensors, strict=True)):
                keys["general.file_type"] = QUANTS["F16"].file_type
        return write_gguf(to, make_shards(keys, outputs), label="Merging")


def _untied(file: ModelFile, adapted: Collection[str]) -> list[TensorInfo]:
    """If the output is the embedding and either is adapted, they differ from now on."""
    tensors = list(file.tensors.values())
    if _OUTPUT in file.tensors or not (_OUTPUT in adapted or EMBEDDING in adapted):
        return tensors
    model = bind_model(file, installed_plugins(), {})
    if _OUTPUT not in dict(model.weights()):
        return tensors
    if model.start_token is not None:  # Its logits may be scaled by whether the two are tied.
        raise UnsupportedError(
            f"{file.path} is an encoder-decoder whose output is its embedding, and an adapter for "
            "either cannot be merged. Apply it with --lora when you run the model."
        )
    return [*tensors, dataclasses.replace(file.tensors[EMBEDDING], name=_OUTPUT)]


def _weight_scales(file: ModelFile, changed: Collection[str]) -> dict[str, TensorInfo]:
    """The scales that these matrices are stored with, by the matrices' names."""
    if not any(name.removesuffix("weight") + "scale" in file.tensors for name in changed):
        return {}
    return {
        path + "weight": file.tensors[layer.weight_scale.name]
        for path, layer in bind_model(file, installed_plugins(), {}).modules()
        if isinstance(layer, Scalable) and layer.weight_scale and path + "weight" in changed
    }


def _rescaled(file: ModelFile, matrix: TensorInfo, scale: TensorInfo | None) -> TensorSource:
    """A matrix with its scale multiplied in, since an adapter's term comes after that."""
    stored = TensorSource.in_file(file, matrix)
    if scale is None:
        return stored
    factors, read = dequantize(file.read(scale), scale.type), stored.open()

    def rows(first: int, end: int) -> Values:
        with np.errstate(all="ignore"):  # The writer refuses what is not finite.
            return read(first, end) * factors[np.arange(first, end) // matrix.shape[-2], None]

    return dataclasses.replace(stored, open=lambda: rows, read=None)


def _merged(base: TensorSource, adapters: Sequence[_Scaled]) -> TensorSource:
    own = [(file, scale) for file, scale in adapters if scale and base.name in file.pairs]
    if not own:
        return base
    kind = F16 if base.type.bits < F16.bits else base.type
    opened = functools.partial(_open, base, own)
    return TensorSource(base.name, base.shape, kind, f"{base.origin}, with its adapters", opened)


def _open(base: TensorSource, adapters: Sequence[_Scaled]) -> Rows:
    factors = [_factors(base.name, file, scale) for file, scale in adapters]
    read, height = base.open(), base.matrices[1]

    def rows(first: int, end: int) -> Values:
        values = read(first, end)
        with np.errstate(all="ignore"):  # The writer refuses what is not finite.
            for left, right in factors:
                values = values + left[first:end] @ right[first // height]
        return values

    return rows


def _factors(name: str, file: LoraFile, scale: float) -> tuple[Values, Values]:
    """(the rows of all matrices, rank) and (matrices, rank, columns)."""
    pair = file.pairs[name]
    a, b = (dequantize(file.read(one), one.type).reshape(one.shape) for one in (pair.a, pair.b))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ModelFileError(
            f"{file.path} is damaged: its tensors for {name} hold NaN or infinite values. "
            "Download or convert it again."
        )
    left, right = (a, b.T) if is_flipped(name) else (b, a)
    with np.errstate(all="ignore"):
        left = left.reshape(-1, left.shape[-1]) * np.float32(scale * pair.factor)
    return left, right.reshape(-1, *right.shape[-2:])
