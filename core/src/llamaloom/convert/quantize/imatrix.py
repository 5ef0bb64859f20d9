"""The importance matrix (imatrix): mean squared activations for each column of a weight.

GGUF   NAME.in_sum2 (experts, columns) and NAME.counts (experts, 1), with imatrix.* keys
.dat   entries | for each: name, chunks, length, means x chunks | chunks, the text's name
       Numbers are int32 and float32, and a name follows its length. Old files end sooner.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, abridged, warn
from ...ggml.types import F32
from ...modelfile import ModelFile
from ..gguf.file_kinds import IMPORTANCE_MATRIX, check_gguf_kind, check_kind
from ..gguf.output import atomic_outputs, check_output
from ..gguf.tensors import OutputTensor, TensorSource, Values
from ..gguf.writer import Destination, make_shards, write_gguf

Form = Literal["gguf", "dat"]
_DEFAULT_CHUNK_SIZE = 512
_MAX_NAMED = 3


@dataclass(frozen=True)
class Entry:
    """One weight's sums of squared activations, and their counts."""

    sums: NDArray[np.float64]
    """(groups, columns): of the squares of the inputs. A group is an expert, or the whole."""
    counts: NDArray[np.float64]
    """(groups,): the inputs that were summed."""

    @property
    def means(self) -> NDArray[np.float64]:
        """All columns count alike in an expert that was never chosen."""
        counts = self.counts[:, None]
        return np.where(counts > 0, self.sums / np.maximum(counts, 1), 1)


@dataclass
class ImportanceMatrix:
    """An imatrix: an entry for each weight, and the datasets that it was collected on."""

    entries: dict[str, Entry] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    chunks: int = 0
    chunk_size: int = _DEFAULT_CHUNK_SIZE

    def add(self, name: str, new: Entry) -> None:
        if (old := self.entries.setdefault(name, new)) is new:
            return
        fewer, groups = sorted([len(old.counts), len(new.counts)])  # A .dat file knows no groups.
        if old.sums.size != new.sums.size or fewer not in (1, groups):
            raise InputError(
                f"The importance matrices are for different models: {name} has "
                f"{old.sums.size} columns in one, and {new.sums.size} in another."
            )
        sums = old.sums.reshape(groups, -1) + new.sums.reshape(groups, -1)
        self.entries[name] = Entry(sums, old.counts + new.counts)

    def merge(self, other: "ImportanceMatrix") -> None:
        lone = sorted(n for n in self.entries.keys() ^ other.entries if n.startswith("blk."))
        mismatched = self.entries and lone
        for name, entry in other.entries.items():
            self.add(name, entry)
        if mismatched:  # No error, because a .dat file may leave out experts that were not chosen.
            warn(
                f"The importance matrices may be for different models: {len(lone)} tensors, such "
                f"as {lone[0]}, are in only one."
            )
        self.datasets += other.datasets
        self.chunks += other.chunks

    def for_model(self, sources: Sequence[TensorSource], *, origin: Path) -> dict[str, Values]:
        """The means, with a row for each matrix of each tensor."""
        tensors = {source.name: source for source in sources}
        fitted, problems = {}, []
        for name, entry in self.entries.items():
            if not (tensor := tensors.get(name)):
                if name != "output.weight":
                    problems.append(f"the model has no {name}")
            elif entry.sums.size != (size := tensor.matrices[0] * tensor.shape[-1]):
                problems.append(f"{name} has {entry.sums.size} columns in it, not {size}")
            else:
                fitted[name] = entry.means.astype(np.float32).reshape(-1, tensor.shape[-1])
        if problems:
            raise InputError(
                f"{origin} is the importance matrix of another model: "
                f"{abridged(problems, _MAX_NAMED)}. Make one with `llamaloom imatrix`."
            )
        return fitted


def read_importance(path: Path) -> ImportanceMatrix:
    try:
        with path.open("rb") as file, np.errstate(invalid="ignore"):
            matrix = _read_gguf(path) if file.read(4) == b"GGUF" else _read_dat(file, path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check it.") from None
    for name, entry in matrix.entries.items():
        if not all(np.isfinite(x).all() and x.min() >= 0 for x in (entry.sums, entry.counts)):
            raise _damaged(path, f"{name!r:.80} has values that are negative or not numbers")
    if not matrix.entries:
        raise _damaged(path, "it has no entries")
    return matrix


def check_importance_output(to: Destination, form: Form) -> None:
    """Find out whether the matrix has a place, and replaces nothing but another."""
    check_output(to.path, to.inputs)
    if form == "dat":
        check_kind(to.path, IMPORTANCE_MATRIX, read_importance)
    else:
        check_gguf_kind(to.path, IMPORTANCE_MATRIX)


def write_importance(matrix: ImportanceMatrix, to: Destination, form: Form) -> None:
    if form == "dat":
        check_importance_output(to, form)
        data = _encode_dat(matrix)
        with atomic_outputs([to.path], size=len(data)) as [file]:
            file.write(data)
        return
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": matrix.datasets or ["unnamed"],  # Some llama-quantize crash on none.
        "imatrix.chunk_count": matrix.chunks,
        "imatrix.chunk_size": matrix.chunk_size,
    }
    tensors = []
    for name, entry in sorted(matrix.entries.items()):
        for part, values in ("in_sum2", entry.sums), ("counts", entry.counts[:, None]):
            load = values.astype(np.float32).copy
            source = TensorSource.whole(f"{name}.{part}", values.shape, F32, load, origin=name)
            tensors.append(OutputTensor(source, F32))
    write_gguf(to, make_shards(metadata, tensors), label="Writing")


def _read_gguf(path: Path) -> ImportanceMatrix:
    with ModelFile(path) as file:
        keys, matrix = file.metadata, ImportanceMatrix()
        for stored, sums in file.tensors.items():
            if (name := stored.removesuffix(".in_sum2")) == stored:
                continue
            counts = file.tensors.get(f"{name}.counts")
            if not (counts and counts.type is sums.type is F32 and counts.nbytes and sums.nbytes):
                raise _damaged(path, f"{name} lacks its sums or counts in F32")
            if sums.nbytes % counts.nbytes:
                raise _damaged(path, f"the counts of {name} do not fit its sums")
            both = [file.read(one).view(np.float32).astype(np.float64) for one in (sums, counts)]
            matrix.entries[name] = Entry(both[0].reshape(len(both[1]), -1), both[1])
    if isinstance(datasets := keys.get("imatrix.datasets"), list):
        matrix.datasets = list(map(str, datasets))
    for attribute, key in ("chunks", "chunk_count"), ("chunk_size", "chunk_size"):
        if type(number := keys.get(f"imatrix.{key}")) is int and 0 < number < 1 << 30:
            setattr(matrix, attribute, number)
    return matrix


def _read_dat(file: BinaryIO, path: Path) -> ImportanceMatrix:
    size, matrix = file.seek(0, 2), ImportanceMatrix()
    file.seek(0)

    def take(count: int) -> bytes:
        if not 0 <= count <= size - file.tell():
            raise _damaged(path, "it is truncated, or in neither the GGUF nor the .dat form")
        return file.read(count)

    def number() -> int:
        return int.from_bytes(take(4), "little", signed=True)

    for _ in range(number()):
        name, chunks = take(number()).decode(errors="replace"), max(number(), 1)
        sums = np.frombuffer(take(4 * number() or -1), "<f4")[None].astype(np.float64)
        matrix.entries[name] = Entry(
            sums * _DEFAULT_CHUNK_SIZE, np.full(1, 1.0 * chunks * _DEFAULT_CHUNK_SIZE)
        )
    if file.tell() < size:
        matrix.chunks = max(number(), 0)
    if file.tell() < size and (dataset := take(number())):
        matrix.datasets.append(dataset.decode(errors="replace"))
    return matrix


def _encode_dat(matrix: ImportanceMatrix) -> bytes:
    def text(value: str) -> bytes:
        data = value.encode(errors="replace")
        return struct.pack("<i", len(data)) + data

    parts = [struct.pack("<i", len(matrix.entries))]
    for name, entry in sorted(matrix.entries.items()):
        chunks = int(np.clip(np.ceil(entry.counts.max() / matrix.chunk_size), 1, 1 << 30))
        parts += [text(name), struct.pack("<ii", chunks, entry.sums.size)]
        parts.append((entry.means * chunks).astype("<f4").tobytes())
    parts += [struct.pack("<i", min(matrix.chunks, 1 << 30)), text("".join(matrix.datasets[-1:]))]
    return b"".join(parts)


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is not a usable importance matrix: {cause}. Make one with `llamaloom imatrix`."
    )
