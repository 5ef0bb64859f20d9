"""Turns the quantization options into each tensor's type and imatrix weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError, warn
from ...ggml.types import TensorType
from ...plugins import Plugins
from ..gguf.tensors import OutputTensor, TensorSource, Values
from ..gguf.writer import Destination, make_shards
from .fp8_scales import with_fp8_scales
from .imatrix import read_importance
from .quant_rules import Overrides, choose_types, is_quantizable, role_of, roles_of
from .quant_types import QUANTS, TOO_COARSE, Quant, fit
from .target_size import types_for_size

_QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class QuantPlan:
    """The options of one quantization: its target, imatrix and overrides."""

    target: Quant | int
    """A quantization, or the most bytes that the files may have."""
    imatrix: Path | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    overrides: Overrides = field(default_factory=Overrides)
    pure: bool = False
    requantize: bool = False
    plugins: Plugins | None = None


def apply_plan(
    plan: QuantPlan,
    sources: Sequence[TensorSource],
    settings: Mapping[str, Any],
    to: Destination,
    *,
    stored: Mapping[str, Any],
    shards: Sequence[int] = (),
) -> tuple[dict[str, Any], list[OutputTensor]]:
    """The metadata and the tensors to write.

    `settings` is the metadata as plain values, and `stored` is the same as it is to be written.
    """
    importance, notes = _importance(plan, sources)
    metadata = {k: value for k, value in stored.items() if not k.startswith("quantize.imatrix.")}
    metadata |= notes | {"general.quantization_version": _QUANTIZATION_VERSION}
    shapes = {source.name: source.shape for source in sources}
    free = [s for s in sources if is_quantizable(s.name, s.shape) and not s.fixed]
    _warn_of_idle(plan.overrides, free, roles_of(shapes))

    def outputs(types: Mapping[str, TensorType]) -> list[OutputTensor]:
        return with_fp8_scales(
            [
                OutputTensor(
                    s, s.type if s.fixed else types.get(s.name, s.type), importance.get(s.name)
                )
                for s in sources
            ]
        )

    if isinstance(quant := plan.target, Quant):
        types = choose_types(
            quant,
            shapes,
            settings,
            guided=bool(importance),
            pure=plan.pure,
            overrides=plan.overrides,
            plugins=plan.plugins,
        )
        # No imatrix has an MTP layer, which only drafts.
        for name in _of_mtp(shapes) & types.keys() - importance.keys():
            coarse = types[name].needs_importance or types[name].name in (*TOO_COARSE, "Q2_K")
            if coarse and plan.imatrix and not plan.overrides.find(name, is_output=False):
                types[name] = fit(QUANTS["Q4_K_S"].bulk, shapes[name][-1])
        tensors = outputs(types)
    else:
        roles = roles_of(shapes)
        types = {
            s.name: fit(kind, s.shape[-1])
            for s in free
            if (kind := plan.overrides.find(s.name, is_output=roles[s.name] == "output"))
        }
        free = [source for source in free if source.name not in types]
        _refuse_requantizing(plan, free)
        draft = make_shards(metadata | {"general.file_type": 0}, outputs(types), shards)
        tensors = outputs(types | types_for_size(quant, draft, free, importance, to))
        quant = _nearest_quant(tensors)
    changed = [t for t in tensors if t.type is not t.source.type]
    _refuse_requantizing(plan, [tensor.source for tensor in changed])
    _refuse_unguided(plan, changed, dry_run=to.dry_run)
    return metadata | {"general.file_type": quant.file_type}, tensors


def _of_mtp(names: Collection[str]) -> set[str]:
    layers = tuple({name.partition("nextn.")[0] for name in names if ".nextn." in name})
    return {name for name in names if name.startswith(layers)}


def _importance(
    plan: QuantPlan, sources: Sequence[TensorSource]
) -> tuple[dict[str, Values], dict[str, Any]]:
    if not plan.imatrix:
        if isinstance(plan.target, int) or plan.include or plan.exclude:
            raise InputError(
                "--target-size, --include-weights and --exclude-weights need an importance "
                "matrix. Make one with `llamaloom imatrix`, and pass it with --imatrix."
            )
        return {}, {}
    matrix = read_importance(plan.imatrix)
    fitted = matrix.for_model(sources, origin=plan.imatrix)
    matrices = [s.name for s in sources if is_quantizable(s.name, s.shape) and not s.fixed]
    known = {*fitted, *_of_mtp(matrices)}
    if absent := [name for name in matrices if name.startswith("blk.") and name not in known]:
        warn(f"{plan.imatrix} has nothing on {len(absent)} matrices, such as {absent[0]}.")
    for part in *plan.include, *plan.exclude:
        if not any(part in name for name in fitted):
            warn(f"{part!r} has no effect: it is in no name in {plan.imatrix}.")
    fitted = {
        name: values
        for name, values in fitted.items()
        if any(part in name for part in plan.include or [""])
        and not any(part in name for part in plan.exclude)
    }
    notes = {
        "file": plan.imatrix.name,
        "dataset": matrix.datasets and Path(matrix.datasets[0]).name,
        "entries_count": len(fitted),
        "chunks_count": matrix.chunks,
    }
    return fitted, {f"quantize.imatrix.{key}": value for key, value in notes.items() if value}


def _warn_of_idle(
    overrides: Overrides, free: Sequence[TensorSource], roles: Mapping[str, str]
) -> None:
    for pattern, _ in overrides.patterns:
        if not any(pattern.search(source.name) for source in free):
            warn(f"{pattern.pattern!r} has no effect: it names no tensor that is quantized.")
    if overrides.output and overrides.embedding and "output.weight" not in roles:
        warn("--output-tensor-type has no effect: this model's output is its embedding.")


def _refuse_requantizing(plan: QuantPlan, changed: Sequence[TensorSource]) -> None:
    for source in () if plan.requantize else changed:
        if source.type.block > 1:
            raise InputError(
                f"{source.origin} is {source.type.name} already, and quantizing it again would add "
                "to its error. Start from an F16 or BF16 file, or pass --allow-requantize."
            )


def _refuse_unguided(plan: QuantPlan, changed: Sequence[OutputTensor], *, dry_run: bool) -> None:
    coarse = (*TOO_COARSE, "Q2_K") if plan.target is QUANTS["Q2_K_S"] else TOO_COARSE
    for tensor in changed:
        name, kind = tensor.source.name, tensor.type
        is_table = role_of(name) in ("embedding", "output")
        if tensor.importance is None and (
            kind.needs_importance or (kind.name in coarse and not is_table)
        ):
            if not plan.imatrix:
                remedy = "Make one with `llamaloom imatrix`, and pass it with --imatrix."
            elif is_table:
                remedy = "Give it another type with --token-embedding-type or --output-tensor-type."
            else:
                remedy = f"{plan.imatrix} has none for it. Give it a type with --tensor-type."
            message = f"{name} would be {kind.name}, which needs an importance matrix. {remedy}"
            if not dry_run:
                raise InputError(message)
            warn(message)
            return


def _nearest_quant(tensors: Sequence[OutputTensor]) -> Quant:
    """The format has no name for a mix of our own, so it gets that of its commonest type."""
    return max(
        QUANTS.values(), key=lambda quant: sum(t.nbytes for t in tensors if t.type is quant.bulk)
    )
