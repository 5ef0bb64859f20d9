"""Maps a PEFT adapter's LoRA factors to GGUF, with the base model's names and transforms."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ... import nn
from ...errors import ConversionError, UnsupportedError, abridged, warn
from ...ggml.types import F32
from ...modelfile.lora import EMBEDDING
from ..gguf.tensors import TensorSource, Values
from ..hf.family import Family
from ..hf.mapping import possible_sources
from .factors import FactorMoves, MixedError, find_moves
from .peft import MERGE_INSTEAD, PeftAdapter, Settings, Target

_OUTPUT = "output.weight"


@dataclass(frozen=True)
class _Use:
    """A GGUF weight that is derived from a tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[Values], Values]
    expert: int | None
    """Which of the weight's matrices it gives, if each is a tensor of its own."""

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape[self.expert is not None :]


@dataclass(frozen=True)
class _Part:
    """The LoRA update that one target adds to one weight."""

    target: Target
    use: _Use
    moves: FactorMoves
    rank: int
    scale: float
    a_gives_rows: bool

    def factor(self, *, of_rows: bool) -> Values:
        """A row of `rank` values for each of the weight's rows, or for each of its columns."""
        if of_rows == self.a_gives_rows:  # It is (experts, rank, inputs).
            values = self.target.a.read()
            lines = values.reshape(-1, self.rank, values.shape[-1]).swapaxes(1, 2)
        else:  # It is (outputs, rank, experts).
            values = self.target.b.read() * np.float32(self.scale)
            lines = np.moveaxis(values.reshape(len(values), self.rank, -1), 2, 0)
        return lines.reshape(-1, self.rank)[self.moves.rows if of_rows else self.moves.columns]


class _UnfitError(Exception):
    """An adapter's tensor whose shape does not match the base model."""


def adapter_sources(adapter: PeftAdapter, family: Family, *, base: str) -> list[TensorSource]:
    """NAME.lora_a and NAME.lora_b, for a file whose alpha is the adapter's `lora_alpha`."""
    model, settings = family.model, adapter.settings
    uses = _uses(model)
    parts: dict[str, list[_Part]] = {}
    absent, unfit, mixed, idle = [], [], [], []
    for target in adapter.targets:
        module = target.module
        if model.usual_hf_name(f"{module}.weight") is None:
            idle.append(module)
        elif not (options := list(_parameters(module, settings, model, uses))):
            if module not in absent:
                absent.append(module)
        else:
            try:
                for part in _place(target, options, settings):
                    parts.setdefault(part.use.name, []).append(part)
            except _UnfitError as error:
                unfit.append(f"{module} {error}")
            except MixedError:
                mixed.append(module)
    unfit += _check_others(adapter, model, uses, has_tables=bool({EMBEDDING, _OUTPUT} & {*parts}))
    if absent or unfit:
        lacks = f" It has no module named {abridged(absent)}." if absent else ""
        raise ConversionError(
            f"The adapter in {adapter.folder} does not fit the {family.architecture} model {base}."
            f"{lacks}{f' {abridged(unfit)}.' if unfit else ''} "
            "Name the model that it was trained on with --base, or merge the two with PEFT."
        )
    if mixed or not parts:
        raise UnsupportedError(
            f"{adapter.folder} adapts {abridged(mixed or idle)}, which a GGUF adapter of a "
            f"{family.architecture} model cannot. {MERGE_INSTEAD}"
        )
    if idle:
        warn(f"{len(idle)} modules that the base's GGUF file lacks are left out: {abridged(idle)}.")
    if family.hf_config.get("tie_word_embeddings") and {EMBEDDING, _OUTPUT} & {*parts}:
        warn(
            "The base's output is its embedding, and llama.cpp cannot adapt one without the other. "
            "To run this adapter there, use `llamaloom merge-lora`."
        )
    return [
        source
        for name, _ in model.weights()
        if name in parts
        for source in _pair(parts[name], settings.lora_alpha)
    ]


def _uses(model: nn.Model) -> dict[str, list[_Use]]:
    """By the name of the tensor in a checkpoint."""
    uses: dict[str, list[_Use]] = {}
    for name, weight in model.weights():
        for source in possible_sources(name, model.hf_names) if len(weight.shape) > 1 else ():
            stacked = "{expert}" in source.name
            shape = weight.shape[stacked:]
            convert = functools.partial(_convert, model, name, shape, source.change)
            for number, stored in enumerate(source.names(weight.shape[0])):
                use = _Use(name, weight.shape, convert, number if stacked else None)
                uses.setdefault(stored, []).append(use)
    return uses


def _convert(
    model: nn.Model,
    name: str,
    shape: tuple[int, ...],
    change: Callable[[Values, nn.Config], Values] | None,
    values: Values,
) -> Values:
    try:
        values = change(values, model.config) if change else values
    except (ValueError, IndexError):
        raise _UnfitError from None
    if values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise _UnfitError
    return model.from_hf(name, values.reshape(shape))


def _parameters(
    module: str, settings: Settings, model: nn.Model, uses: dict[str, list[_Use]]
) -> Iterator[tuple[str, list[_Use]]]:
    """What the factors may be for, each with the path that the config's patterns see.

    The file does not say which of a module's parameters they belong to. Only their shapes do.
    """
    ends = {"weight", *(name.rpartition(".")[2] for name in settings.target_parameters)}
    for end in sorted(ends):
        named = settings.targets(parameter := f"{module}.{end}")
        if (named or end == "weight") and (found := uses.get(model.usual_hf_name(parameter) or "")):
            yield parameter if named else module, found


def _place(
    target: Target, options: Sequence[tuple[str, list[_Use]]], settings: Settings
) -> list[_Part]:
    """A checkpoint may hold a matrix either way round, and fan_in_fan_out is one flag for all.

    The way that counts is the one in which lora_A meets the input.
    """
    (depth, inputs), outputs = target.a.shape, target.b.shape[0]
    problem: Exception = _UnfitError(f"has {inputs} inputs and {outputs} outputs in the adapter")
    for path, uses in options:
        if target.is_embedding != any(use.name == EMBEDDING for use in uses):
            raise MixedError  # No other table is adapted as it is looked up.
        rank, stack = settings.rank(path), uses[0].own_shape[:-2]
        stack = () if path.endswith(".weight") or path == target.module else stack
        for stored_by_input in False, True:
            old = (*stack, inputs, outputs) if stored_by_input else (*stack, outputs, inputs)
            try:
                moves = [find_moves(use.convert, old, use.own_shape) for use in uses]
            except (_UnfitError, MixedError) as error:
                problem = error if isinstance(error, MixedError) else problem
                continue
            by_rows = [one.transposed != stored_by_input for one in moves]
            if target.is_embedding not in by_rows:
                continue
            if depth != rank * math.prod(stack):
                found = depth / math.prod(stack)
                raise _UnfitError(f"has the rank {found:g}, and adapter_config.json says {rank}")
            return [
                _Part(target, use, one, rank, settings.scale(path), a_gives_rows)
                for use, one, a_gives_rows in zip(uses, moves, by_rows, strict=True)
            ]
    raise problem


def _check_others(
    adapter: PeftAdapter, model: nn.Model, uses: dict[str, list[_Use]], *, has_tables: bool
) -> list[str]:
    """With factors for the embedding or the output, PEFT saves an unchanged copy of both."""
    unfit, whole = [], []
    for name, tensor in adapter.others.items():
        usual = re.sub(r"\.bias$", ".weight", model.usual_hf_name(name) or "")
        tables = [use for use in uses.get(usual, ()) if use.name in (EMBEDDING, _OUTPUT)]
        if tables and tensor.shape[:1] != tables[0].shape[:1]:
            unfit.append(f"{name} is {tensor.shape}, for another vocabulary")
        elif not (tables and has_tables):
            whole.append(name)
    if whole and not unfit:
        raise UnsupportedError(
            f"{adapter.folder} has whole tensors, which a GGUF adapter cannot hold: "
            f"{abridged(whole)}. {MERGE_INSTEAD}"
        )
    return unfit


def _pair(parts: Sequence[_Part], alpha: float) -> Iterator[TensorSource]:
    """Experts that are not adapted, or have a lower rank, are filled with zeros."""
    use, rank = parts[0].use, max(part.rank for part in parts)
    *stack, rows, columns = use.shape
    flipped = use.name == EMBEDDING

    def load(half: str) -> Values:
        of_rows = (half == "b") != flipped
        values = np.zeros((*stack, rows if of_rows else columns, rank), np.float32)
        for part in parts:
            own = values if part.use.expert is None else values[part.use.expert]
            own[..., : part.rank] = part.factor(of_rows=of_rows)
        return values if half == "b" or flipped else np.ascontiguousarray(values.swapaxes(-1, -2))

    # A reader multiplies by alpha / rank, and the rest of each scale goes into lora_B.
    applied = alpha / rank if alpha else 1.0
    parts = [dataclasses.replace(part, scale=part.scale / applied) for part in parts]
    shapes = {"a": (*stack, rank, columns), "b": (*stack, rows, rank)}
    if flipped:
        shapes = {"a": (rows, rank), "b": (columns, rank)}
    origin = f"for {parts[0].target.module} in {parts[0].target.a.path}"
    for half, shape in shapes.items():
        name = f"{use.name}.lora_{half}"
        yield TensorSource.whole(name, shape, F32, functools.partial(load, half), origin=origin)
