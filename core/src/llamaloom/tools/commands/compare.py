"""`compare`: the size, speed and KL divergence of several quantizations of a model."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.validation import PathName, checked, is_size
from ...convert.gguf.file_kinds import check_kind
from ...convert.gguf.output import atomic_outputs, check_output, scratch_folder
from ...convert.quantize.quant_types import find_quant, is_quant
from ...engine.model import LoadedModel
from ...errors import InputError
from ...modelfile import ModelFile
from ...system.host import cache_folder
from .. import logits_file
from ..chunks import DEFAULT_CHUNK_SIZE, cut, find_base, find_pinned, given_text, load
from ..plot import Point, draw, is_plot
from ..scores import Divergence, Perplexity
from .bench import BenchCase, run_test
from .convert import quantize
from .perplexity import Chunks, check_alike, saved_base, score

_PROMPT, _ANSWER, _REPETITIONS = 128, 16, 2
_MIN_CHUNK_SIZE = 32


@dataclass(frozen=True)
class Candidate:
    """The measurements of one quantization."""

    name: str
    size: int
    bits_per_weight: float
    prompt_speed: float
    """In tokens a second."""
    generation_speed: float
    perplexity: float
    divergence: Divergence | None
    """The base has none."""


@checked
def compare(
    base: PathName,
    candidates: Sequence[PathName],
    file: PathName | None = None,
    *,
    text: str | None = None,
    n_ctx: int = DEFAULT_CHUNK_SIZE,
    chunks: Chunks = 16,
    imatrix: PathName | None = None,
    keep: PathName | None = None,
    plot: PathName | None = None,
    progress: bool = False,
    **options: Any,
) -> list[Candidate]:
    """Measure the base, and then each candidate against it. `plot` is an SVG file to draw.

    A candidate is a model, or a quantization or a size to make of the base. What is made is
    removed again, unless `keep` names a folder for it. `options` are those of loading a model.
    """
    content, source = given_text(file, text)
    made = [one for one in candidates if _is_recipe(one)]
    if not candidates or ((imatrix or keep) and not made):
        raise InputError(
            "Name what to compare. --imatrix and --keep need a quantization or a size."
        )
    if n_ctx < _MIN_CHUNK_SIZE:
        raise InputError(f"To measure speed, a chunk (-c) needs at least {_MIN_CHUNK_SIZE} tokens.")
    base = find_base(base, options, progress=progress)
    paths = {
        one: find_pinned(one, options, progress=progress) for one in candidates if one not in made
    }
    inputs = [Path(one) for one in (file, imatrix) if one]
    for path in base, *paths.values():
        with ModelFile(path) as stored:
            inputs += stored.files
    for recipe in made:  # Whatever is wrong with one shows before any is measured.
        _check_recipe(str(recipe), base, imatrix)
        if keep:
            check_output(Path(keep, _file_name(base, recipe)), inputs)
    if plot:
        if Path(plot).suffix.lower() != ".svg":
            raise InputError(f"The plot is drawn as SVG. Give it a name that ends so, not {plot}.")
        check_output(Path(plot), inputs)
        check_kind(Path(plot), "a plot of `compare`", lambda old: is_plot(old.read_bytes()))

    # The system's temporary folder may be memory.
    with scratch_folder(cache_folder() / "models") as scratch, ExitStack() as stack:
        with load(base, n_ctx, options, progress=progress) as model:
            model.require("logits")
            token_chunks = cut(model.encode(content), n_ctx, source=source, most=chunks)
            size = logits_file.file_size(token_chunks, model.vocab_size)
            with atomic_outputs([logits := scratch / "logits"], size=size) as [output]:
                result = score(model, token_chunks, save=output, progress=progress)
            rows, keys = [_measure(model, base.name, result, n_ctx)], model.file.metadata
        saved = stack.enter_context(logits.open("rb"))
        for one in candidates:
            path = paths.get(one) or Path(keep or scratch, _file_name(base, one))
            if one in made:
                target, pins = _target(str(one)), options.get("plugins", ())
                quantize(base, path, **target, imatrix=imatrix, plugins=pins, progress=progress)
            with load(path, n_ctx, options, progress=progress) as model:
                check_alike(model, keys, base)
                against = saved_base(logits_file.SavedLogits(saved, logits))
                result = score(model, token_chunks, base=against, progress=progress)
                rows.append(_measure(model, Path(one).name, result, n_ctx))
            if one in made and not keep:
                path.unlink()
    if plot:
        points = [
            Point(row.name, row.size, row.generation_speed, row.divergence.mean)
            for row in rows
            if row.divergence
        ]
        svg = draw(points, base=rows[0].name).encode(errors="replace")
        with atomic_outputs([Path(plot)], size=len(svg)) as [output]:
            output.write(svg)
    return rows


def _is_recipe(name: PathName) -> bool:
    return isinstance(name, str) and (is_quant(name) or is_size(name)) and not os.path.lexists(name)


def _target(recipe: str) -> dict[str, Any]:
    return {"quant" if is_quant(recipe) else "target_size": recipe}


def _file_name(base: Path, recipe: PathName) -> str:
    return f"{base.stem}-{str(recipe).upper()}.gguf"


def _check_recipe(recipe: str, base: Path, imatrix: PathName | None) -> None:
    if not imatrix and (not is_quant(recipe) or find_quant(recipe).needs_matrix):
        raise InputError(f"{recipe} needs an importance matrix. Pass one with --imatrix.")
    with ModelFile(base) as file:
        if any(t.type.holds_weights and t.type.bits < 16 for t in file.tensors.values()):
            raise InputError(
                f"{base} is quantized already, so {recipe} is not made of it. "
                "Use a base in F16 or BF16."
            )
    quantize(base, os.devnull, **_target(recipe), imatrix=imatrix, dry_run=True)


def _measure(model: LoadedModel, name: str, result: Perplexity, chunk_size: int) -> Candidate:
    model.runner.pages.truncate(0, 0)
    tests = BenchCase(min(_PROMPT, chunk_size // 2), 0, 0), BenchCase(0, _ANSWER, 0)
    prompt, answer = (run_test(model, test, repetitions=_REPETITIONS) for test in tests)
    return Candidate(
        name=name,
        size=sum(path.stat().st_size for path in model.file.files),
        bits_per_weight=8 * prompt["model_size"] / prompt["model_n_params"],
        prompt_speed=prompt["avg_ts"],
        generation_speed=answer["avg_ts"],
        perplexity=result.perplexity,
        divergence=result.divergence,
    )
