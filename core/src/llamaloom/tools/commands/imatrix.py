"""`imatrix`: collects an importance matrix from a calibration text, or merges several."""

import contextlib
import dataclasses
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from ...config.validation import PathName, checked
from ...convert.gguf.tensors import TensorSource
from ...convert.gguf.writer import Destination
from ...convert.quantize.imatrix import (
    Entry,
    Form,
    ImportanceMatrix,
    check_importance_output,
    read_importance,
    write_importance,
)
from ...engine.model import LoadedModel
from ...errors import ComputeError, InputError
from ...memory import Batch
from ...modelfile import ModelFile
from ...system.progress import progress_bar
from ..chunks import (
    DEFAULT_CHUNK_SIZE,
    Row,
    TokenChunks,
    cut,
    find_pinned,
    given_text,
    load,
    predict,
    targets,
)
from ..scores import Perplexity, Scores, normalize
from .perplexity import Chunks

_OUTPUTS = ("output.weight", "token_embd.weight")


@dataclass(frozen=True)
class Collected:
    """A summary of the imatrix that was written."""

    path: Path
    entries: int
    chunks: int
    """With those of the matrices that were added."""
    unused_experts: dict[str, int]
    """For each tensor with experts that no token chose, how many those are."""
    perplexity: Perplexity | None


@checked
def imatrix(
    model: PathName | None = None,
    file: PathName | None = None,
    output: PathName = "imatrix.gguf",
    *,
    text: str | None = None,
    n_ctx: int = DEFAULT_CHUNK_SIZE,
    chunks: Chunks = -1,
    from_chunk: NonNegativeInt = 0,
    in_files: Sequence[PathName] = (),
    output_format: Form | None = None,
    process_output: bool = False,
    parse_special: bool = False,
    ppl: bool = True,
    output_frequency: NonNegativeInt = 0,
    save_frequency: NonNegativeInt = 0,
    progress: bool = False,
    **options: Any,
) -> Collected:
    """Collect an importance matrix from a text, and add those of `in_files` to it.

    Without a text, they are only joined. The form is by default that of the output's suffix.
    `options` are those of loading a model.
    """
    matrix, path, result = ImportanceMatrix(chunk_size=n_ctx), Path(output), None
    form: Form = output_format or ("dat" if path.suffix == ".dat" else "gguf")
    given = None if in_files and file is text is None else given_text(file, text)
    if given and model is None:
        raise InputError("There is no model to run the text. Name one with -m or -hf.")
    inputs, sources = [Path(one) for one in (*in_files, file) if one], None
    if model is not None:
        with ModelFile(model := find_pinned(model, options, progress=progress)) as stored:
            sources = [TensorSource.in_file(stored, tensor) for tensor in stored.tensors.values()]
            inputs += stored.files
    check_importance_output(to := Destination(path, inputs), form)
    for origin in map(Path, in_files):
        matrix.merge(earlier := read_importance(origin))
        if sources:
            earlier.for_model(sources, origin=origin)
        matrix.chunk_size = n_ctx if given else earlier.chunk_size

    if given and model:
        with load(model, n_ctx, options, progress=progress) as loaded:
            tokens = loaded.encode(given[0], special=parse_special)
            token_chunks = cut(tokens, n_ctx, source=given[1], first=from_chunk, most=chunks)
            scores = Scores() if ppl and "logits" in loaded.runner.plan.signature.shapes else None
            matrix.datasets += [Path(file).name] if file else []
            steps = _collect(loaded, token_chunks, matrix, scores, process_output, progress)
            with contextlib.closing(steps):
                for done in steps:
                    if output_frequency and done % output_frequency == 0:
                        write_importance(matrix, to, form)
                    if save_frequency and done % save_frequency == 0:
                        copy = dataclasses.replace(to, path=Path(f"{path}.at_{matrix.chunks}"))
                        write_importance(matrix, copy, form)
        result = scores.result(len(token_chunks)) if scores else None
    write_importance(matrix, to, form)
    unused = {name: int((entry.counts == 0).sum()) for name, entry in matrix.entries.items()}
    unused = {name: count for name, count in unused.items() if count}
    return Collected(path, len(matrix.entries), matrix.chunks, unused, result)


def _collect(
    model: LoadedModel,
    token_chunks: TokenChunks,
    matrix: ImportanceMatrix,
    scores: Scores | None,
    with_output: bool,
    progress: bool,
) -> Generator[int, None, None]:
    """Run the chunks, and yield after each how many are done."""

    def run(batch: Batch) -> Row:
        logits, activation_sums = model.runner.collect_imatrix(batch)
        for names, sums, counts in activation_sums:
            if not np.isfinite(sums).all():
                raise ComputeError(
                    f"The inputs of {names[0]} are not numbers. Try --check-tensors."
                )
            for name in names:
                if name.startswith("blk.") or (with_output and name in _OUTPUTS):
                    matrix.add(name, Entry(sums.astype(np.float64), counts.astype(np.float64)))
        return logits

    with progress_bar("Collecting", len(token_chunks), "chunk", shown=progress) as advance:
        for done, chunk in enumerate(token_chunks, 1):
            rows = predict(model, chunk, run=run, scored=scores is not None)
            for row, token in zip(rows, targets(chunk), strict=False):
                assert scores
                scores.add(normalize(row), token)
            matrix.chunks += 1
            advance(1, f"PPL {scores.so_far:.4f}" if scores else "")
            yield done
