"""Writes a GGUF file or a set of shards. Only a few pieces of them are in memory at a time."""

import contextlib
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...modelfile.model import shard_name
from ...system.host import default_threads
from ...system.progress import progress_bar
from ..quantize.codec import recoder
from .file_kinds import check_gguf_kind, gguf_kind
from .header import I32, U16, Encoded, alignment_of, encode, encode_header, padded
from .output import atomic_outputs, check_output, refuse_input
from .tensors import OutputTensor, Task

_MAX_SHARDS = 0xFFFF
_MAX_QUEUED = 64
_WRITE_BACK_BYTES = 1 << 25


@dataclass(frozen=True)
class TensorSummary:
    """One tensor's name, shape, type and size in bytes."""

    name: str
    shape: tuple[int, ...]
    """Outermost axis first, as in numpy."""
    type: str
    size: int


@dataclass(frozen=True)
class Written:
    """A summary of the GGUF files that were written, or that a dry run would write."""

    files: list[Path]
    size: int
    """Of all the files, in bytes."""
    bits_per_weight: float
    tensors: list[TensorSummary]


@dataclass(frozen=True)
class Destination:
    """The output path, and the settings for writing to it."""

    path: Path
    inputs: Sequence[Path] = ()
    """The files that must not be written over."""
    threads: int = 0
    progress: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Shard:
    """The metadata and tensors of one output file."""

    metadata: Mapping[str, Encoded]
    tensors: Sequence[OutputTensor]

    def header(self) -> bytes:
        listed = ((t.source.name, t.source.shape, t.type) for t in self.tensors)
        return encode_header(self.metadata, listed)

    def size(self) -> int:
        alignment = alignment_of(self.metadata)
        return len(self.header()) + sum(padded(t.nbytes, alignment) for t in self.tensors)

    def tasks(self) -> Iterator[Task]:
        yield _constant(self.header())
        for tensor in self.tensors:
            yield from tensor.tasks()
            yield _constant(bytes(-tensor.nbytes % alignment_of(self.metadata)))


def shard_counts(
    sizes: Sequence[int], *, max_tensors: int = 0, max_bytes: int = 0, bare_first: bool = False
) -> list[int]:
    """How many tensors each shard gets. One that is over the limit gets a shard to itself."""
    if max_tensors and max_bytes:
        raise InputError("Shards are limited by their size or by their tensors. Give one limit.")
    counts, filled = [0], 0
    for size in sizes:
        full = 0 < max_tensors <= counts[-1] or 0 < max_bytes < filled + size
        if full and counts[-1]:
            counts.append(0)
            filled = 0
        counts[-1] += 1
        filled += size
    return [0, *counts] if bare_first else counts


def make_shards(
    metadata: Mapping[str, Any], tensors: Sequence[OutputTensor], counts: Sequence[int] = ()
) -> list[Shard]:
    """With no counts, it is one plain file. The last shard takes any tensors beyond them."""
    keys = {k: encode(k, value) for k, value in metadata.items() if not k.startswith("split.")}
    if not counts:
        return [Shard(keys, tensors)]
    if len(counts) > _MAX_SHARDS:
        raise InputError(f"A model cannot have {len(counts):,} shards. Make each larger.")
    shards, rest = [], iter(tensors)
    for number, count in enumerate([*counts[:-1], None]):
        own = {"split.no": (number, U16), "split.tensors.count": (len(tensors), I32)}
        own["split.count"] = len(counts), U16
        marks = {key: encode(key, *value) for key, value in own.items()}
        shards.append(Shard(marks if number else keys | marks, [*itertools.islice(rest, count)]))
    return shards


def write_gguf(to: Destination, shards: Sequence[Shard], *, label: str) -> Written:
    """`label` names the work in the progress bar."""
    paths = [to.path]
    if "split.no" in shards[0].metadata:
        stem, count = os.fspath(to.path).removesuffix(".gguf"), len(shards)
        paths = [Path(shard_name(stem, number + 1, count)) for number in range(count)]
    size = sum(shard.size() for shard in shards)
    for path, shard in zip(paths, shards, strict=True):
        (refuse_input if to.dry_run else check_output)(path, to.inputs)
        check_gguf_kind(path, gguf_kind(shard.metadata))
    if not to.dry_run:
        ahead = min(4 * (to.threads or default_threads()), _MAX_QUEUED)
        with contextlib.ExitStack() as stack:
            files = stack.enter_context(atomic_outputs(paths, size=size))
            advance = stack.enter_context(progress_bar(label, size, "B", shown=to.progress))
            pool = start_pool(to)
            stack.callback(pool.shutdown, cancel_futures=True)
            for file, shard in zip(files, shards, strict=True):
                for data in _in_order(pool, shard.tasks(), ahead=ahead):
                    advance(_append(file, data))
    tensors = [
        TensorSummary(t.source.name, t.source.shape, t.type.name, t.nbytes)
        for shard in shards
        for t in shard.tensors
    ]
    weights = sum(math.prod(tensor.shape) for tensor in tensors)
    return Written(paths, size, 8 * sum(t.size for t in tensors) / max(weights, 1), tensors)


def start_pool(to: Destination) -> ThreadPoolExecutor:
    recoder()
    return ThreadPoolExecutor(to.threads or default_threads())


def _constant(data: bytes) -> Task:
    return lambda: np.frombuffer(data, np.uint8)


def _in_order(
    pool: ThreadPoolExecutor, tasks: Iterable[Task], *, ahead: int
) -> Iterator[NDArray[np.uint8]]:
    queued: deque[Future[NDArray[np.uint8]]] = deque()
    for future in map(pool.submit, tasks):
        queued.append(future)
        if len(queued) > ahead:
            yield queued.popleft().result()
    while queued:
        yield queued.popleft().result()


def _append(file: BinaryIO, data: NDArray[np.uint8]) -> int:
    start = file.tell() // _WRITE_BACK_BYTES * _WRITE_BACK_BYTES
    count = file.write(data.data)
    if sys.platform == "linux" and file.tell() >= start + _WRITE_BACK_BYTES:
        # This starts the disk's work, which would otherwise all wait for the final fsync.
        os.posix_fadvise(file.fileno(), start, _WRITE_BACK_BYTES, os.POSIX_FADV_DONTNEED)
    return count
