"""`perplexity`: scores a model on a text, and its KL divergence from a base model."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...config.validation import PathName, checked
from ...convert.gguf.output import atomic_outputs, check_output
from ...engine.model import LoadedModel
from ...errors import InputError
from ...system.progress import progress_bar
from .. import logits_file
from ..chunks import (
    DEFAULT_CHUNK_SIZE,
    Row,
    TokenChunks,
    cut,
    find_base,
    given_text,
    load,
    predict,
    targets,
)
from ..scores import Perplexity, Scores, normalize

Chunks = Annotated[int, Field(ge=-1)]
Base = Callable[[NDArray[np.int32]], Iterable[Row]]
"""The log-probabilities before each target of the next chunk."""


@checked
def perplexity(
    model: PathName,
    file: PathName | None = None,
    *,
    text: str | None = None,
    n_ctx: int | None = None,
    chunks: Chunks = -1,
    base: PathName | None = None,
    base_logits: PathName | None = None,
    save_logits: PathName | None = None,
    progress: bool = False,
    **options: Any,
) -> Perplexity:
    """Score a text in chunks of `n_ctx` tokens, by default 512. `chunks` limits their count.

    The divergence is from the model `base`, or from `base_logits`, a file that `save_logits` wrote
    and that stands for the text too. `options` are those of loading a model.
    """
    if base and base_logits:
        raise InputError("Give either a base model or its saved logits.")
    with contextlib.ExitStack() as stack:
        saved = _open_saved(Path(base_logits), n_ctx, stack) if base_logits else None
        chunk_size = (
            saved.chunks.shape[1] if saved else DEFAULT_CHUNK_SIZE if n_ctx is None else n_ctx
        )
        given = None if saved and file is text is None else given_text(file, text)
        loaded = stack.enter_context(load(model, chunk_size, options, progress=progress))
        loaded.require("logits")
        inputs = [*loaded.file.files, *(Path(one) for one in (file, base_logits) if one)]
        token_chunks = given and cut(
            loaded.encode(given[0]), chunk_size, source=given[1], most=chunks
        )

        against: Base | None = None
        if saved:
            _check_saved(saved, token_chunks, loaded, base_logits)
            token_chunks = saved.chunks[: chunks if chunks > 0 else None]
            against = saved_base(saved)
        elif base:
            base = find_base(base, options, progress=progress)
            other = stack.enter_context(load(base, chunk_size, options, progress=progress))
            check_alike(loaded, other.file.metadata, base)
            inputs += other.file.files
            against = lambda chunk: map(normalize, predict(other, chunk))  # noqa: E731
        assert token_chunks is not None
        output = None
        if save_logits:
            check_output(path := Path(save_logits), inputs)
            size = logits_file.file_size(token_chunks, loaded.vocab_size)
            output = _logits_output(path, size, stack)
        return score(loaded, token_chunks, base=against, save=output, progress=progress)


def score(
    model: LoadedModel,
    token_chunks: TokenChunks,
    *,
    base: Base | None = None,
    save: logits_file.Output | None = None,
    progress: bool,
) -> Perplexity:
    scores = Scores()
    if save:
        logits_file.write_header(save, token_chunks, model.vocab_size)
    with progress_bar("Scoring", len(token_chunks), "chunk", shown=progress) as advance:
        for chunk in token_chunks:
            theirs = base(chunk) if base else itertools.repeat(None)
            ours = predict(model, chunk)
            for row, token, other in zip(ours, targets(chunk), theirs, strict=False):
                scores.add(normalize(row), token, other)
                if save:
                    logits_file.write_row(save, row)
            advance(1, f"PPL {scores.so_far:.4f}")
    return scores.result(len(token_chunks))


def saved_base(saved: logits_file.SavedLogits) -> Base:
    return lambda chunk: (saved.read_row() for _ in targets(chunk))


def check_alike(model: LoadedModel, base: dict[str, Any], name: PathName) -> None:
    if model.tokenizer.vocabulary.tokens != base.get("tokenizer.ggml.tokens"):
        raise InputError(
            f"{model.file.path} and {name} have different vocabularies, so their predictions "
            "cannot be compared. Use a base of the same model."
        )


def _logits_output(path: Path, size: int, stack: contextlib.ExitStack) -> logits_file.Output:
    """The format does not name its model, so a file with content is only ever compared."""
    if not (path.exists() and path.stat().st_size):
        return stack.enter_context(atomic_outputs([path], size=size))[0]
    existing = stack.enter_context(path.open("rb"))
    if existing.read(4) == b"GGUF":  # --kl-divergence-base is easily taken for --base.
        raise InputError(
            f"{path} is a GGUF file, and logits are not saved over it. To measure against a "
            "model, use --base."
        )
    return logits_file.Unchanged(existing, path, size)


def _open_saved(
    path: Path, chunk_size: int | None, stack: contextlib.ExitStack
) -> logits_file.SavedLogits:
    try:
        saved = logits_file.SavedLogits(stack.enter_context(path.open("rb")), path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check it.") from None
    if chunk_size not in (None, own := saved.chunks.shape[1]):
        raise InputError(f"{path} has chunks of {own} tokens, not {chunk_size}. Leave -c out.")
    return saved


def _check_saved(
    saved: logits_file.SavedLogits,
    token_chunks: TokenChunks | None,
    model: LoadedModel,
    path: object,
) -> None:
    if saved.vocabulary != model.vocab_size:
        raise InputError(
            f"{path} is from a model with {saved.vocabulary:,} tokens, and {model.file.path} has "
            f"{model.vocab_size:,}. Use a base of the same model."
        )
    model.checked(np.unique(saved.chunks).tolist())
    if token_chunks is not None and not np.array_equal(
        token_chunks[: len(saved.chunks)], saved.chunks[: len(token_chunks)]
    ):
        raise InputError(f"{path} was made from another text. Leave the text out to use its own.")
