"""`convert` and `quantize`: write a checkpoint as GGUF, or a GGUF model in other types."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from ...config.validation import PathName, byte_count, checked
from ...convert.gguf.metadata import Value, changed_metadata, open_model, read_metadata
from ...convert.gguf.output import within
from ...convert.gguf.tensors import OutputTensor, TensorSource
from ...convert.gguf.writer import Destination, Written, make_shards, shard_counts, write_gguf
from ...convert.quantize.quant_plan import QuantPlan, apply_plan
from ...convert.quantize.quant_rules import Overrides
from ...convert.quantize.quant_types import find_quant, find_type
from ...errors import InputError, warn
from ...hub.fetch import fetch_checkpoint, is_hub_model
from ...hub.request import HubAccess
from ...plugins import installed_plugins

Threads = Annotated[int, Field(ge=0, le=1024)]
_OUTPUT = "output.weight"


@checked
def convert(
    checkpoint: PathName,
    output: PathName | None = None,
    quant: str = "auto",
    *,
    imatrix: PathName | None = None,
    name: str | None = None,
    metadata: Mapping[str, Value] | None = None,
    vocab_only: bool = False,
    mmproj: bool = False,
    mtp: bool = True,
    target_model_dir: PathName | None = None,
    split_max_tensors: NonNegativeInt = 0,
    split_max_size: NonNegativeInt | str = 0,
    no_tensor_first_split: bool = False,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
    plugins: Sequence[str] = (),
    dry_run: bool = False,
    threads: Threads = 0,
    progress: bool = False,
) -> Written:
    """Write a folder or a Hugging Face repository of safetensors as GGUF.

    "auto" is BF16 for a checkpoint in BF16 or FP8, and otherwise F16. By default the output is
    NAME-QUANT.gguf, in the checkpoint's folder or for a repository in the current one. `{ftype}`
    in its name stands for the quantization. `mmproj` writes the image encoder, and not the language
    model, by default as mmproj-NAME-QUANT.gguf. `plugins` are pins, as for `Engine`. A draft
    head gets the tokenizer in `target_model_dir`, which llama.cpp needs.
    """
    from ...convert.hf.checkpoint import read_checkpoint

    if mmproj and (vocab_only or imatrix):
        raise InputError(
            "A vision encoder has no vocabulary or importance matrix. Give --mmproj alone."
        )
    target = None if quant.lower() == "auto" else find_quant(quant)
    max_bytes, folder = byte_count(split_max_size), Path(checkpoint)
    home, stem = folder, folder.resolve().name
    if is_hub_model(checkpoint):
        home, name = Path(), name or stem
        access = HubAccess(revision=revision, token=token, offline=offline, progress=progress)
        access["plugins"] = plugins
        folder = fetch_checkpoint(str(checkpoint), **access)
    elif revision:
        raise InputError(f"A revision chooses within a repository, and {folder} names none.")
    pinned = installed_plugins().pinned(plugins)
    model = read_checkpoint(
        folder,
        target,
        name=name,
        plugins=pinned,
        weights=not vocab_only,
        mmproj=mmproj,
        mtp=mtp,
        target=_path(target_model_dir),
    )
    kind = model.quant.name
    usual = f"{'mmproj-' * mmproj}{stem}-{'vocab' if vocab_only else kind}.gguf"
    path = within(with_type(output, kind) or home, usual)
    plan = QuantPlan(model.quant, imatrix=_path(imatrix), plugins=pinned)
    to = Destination(
        path, [*model.files, *filter(None, [plan.imatrix])], threads, progress, dry_run
    )
    keys, tensors = apply_plan(plan, model.sources, model.metadata, to, stored=model.metadata)
    counts = shard_counts(
        [tensor.nbytes for tensor in tensors],
        max_tensors=split_max_tensors,
        max_bytes=max_bytes,
        bare_first=no_tensor_first_split,
    )
    keys = changed_metadata(keys, metadata or {})
    shards = make_shards(keys, tensors, counts if len(counts) > 1 else ())
    return write_gguf(to, shards, label="Converting")


@checked
def quantize(
    model: PathName,
    output: PathName | None = None,
    quant: str | None = None,
    *,
    target_size: NonNegativeInt | str | None = None,
    imatrix: PathName | None = None,
    include_weights: Sequence[str] = (),
    exclude_weights: Sequence[str] = (),
    tensor_types: Mapping[str, str] | None = None,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    leave_output_tensor: bool = False,
    pure: bool = False,
    allow_requantize: bool = False,
    keep_split: bool = False,
    metadata: Mapping[str, Value] | None = None,
    plugins: Sequence[str] = (),
    dry_run: bool = False,
    threads: Threads = 0,
    progress: bool = False,
) -> Written:
    """Write a GGUF model in the quantization `quant`, or in the best mix within `target_size`.

    `tensor_types` maps regular expressions to types, and the first that is found in a tensor's
    name wins. By default the output is ggml-model-QUANT.gguf, beside the model.
    """
    if (quant is None) == (target_size is None):
        raise InputError("Give either a quantization, such as Q4_K_M, or a target size.")
    if include_weights and exclude_weights:
        raise InputError("--include-weights and --exclude-weights exclude each other. Give one.")
    if leave_output_tensor and output_tensor_type:
        raise InputError("The output tensor cannot be both left and given a type. Choose one.")
    if pure and quant is None:
        raise InputError("--pure gives every tensor one type, and --target-size mixes. Give one.")
    label = str(target_size if quant is None else quant).upper()
    overrides = Overrides(
        [(_pattern(text), find_type(kind)) for text, kind in (tensor_types or {}).items()],
        output=find_type(output_tensor_type) if output_tensor_type else None,
        embedding=find_type(token_embedding_type) if token_embedding_type else None,
    )
    plan = QuantPlan(
        byte_count(label) if quant is None else find_quant("F32" if label == "COPY" else label),
        imatrix=_path(imatrix),
        include=include_weights,
        exclude=exclude_weights,
        overrides=overrides,
        pure=pure,
        requantize=allow_requantize,
        plugins=installed_plugins().pinned(plugins),
    )
    if label == "COPY" and (imatrix or pure or any(vars(overrides).values())):
        raise InputError("COPY changes no tensor. Leave out the options that choose types.")
    with open_model(model) as file:
        if not file.tensors or str(file.metadata.get("general.type")) == "imatrix":
            raise InputError(f"{file.path} holds no weights. Pass the whole model.")
        path = within(output or file.path.parent, f"ggml-model-{label}.gguf")
        to = Destination(
            path, [*file.files, *filter(None, [plan.imatrix])], threads, progress, dry_run
        )
        if leave_output_tensor and _OUTPUT not in file.tensors:
            warn(
                "--leave-output-tensor has no effect: this model's output is its embedding. "
                "Use --token-embedding-type."
            )
        sources = [
            TensorSource.in_file(file, tensor, fixed=leave_output_tensor and tensor.name == _OUTPUT)
            for tensor in file.tensors.values()
        ]
        held = Counter(tensor.path for tensor in file.tensors.values())
        counts = [held[shard] for shard in sorted(file.files)]
        counts = counts if keep_split and len(counts) > 1 else []
        keys = changed_metadata(read_metadata(file), metadata or {})
        if label == "COPY":
            tensors = [OutputTensor(source, source.type) for source in sources]
        else:
            keys, tensors = apply_plan(plan, sources, file.metadata, to, stored=keys, shards=counts)
            keys = changed_metadata(keys, metadata or {})  # The user's word is the last.
        return write_gguf(to, make_shards(keys, tensors, counts), label="Quantizing")


def _path(name: PathName | None) -> Path | None:
    return None if name is None else Path(name)


def with_type(output: PathName | None, kind: str) -> str:
    """`{ftype}` and `{outtype}` become the type, in their own letter case."""
    pattern = re.compile(r"\{(?i:ftype|outtype)\}")
    return pattern.sub(lambda m: kind.lower() if m[0].islower() else kind, str(output or ""))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{text!r:.80} is no regular expression: {error}.") from None
