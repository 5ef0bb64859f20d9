"""A model on disk: one GGUF file or a set of shards, with the user's metadata overrides."""

import contextlib
import copy
import dataclasses
import io
import json
import mmap
import os
import re
import stat
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, ModelFileError, ModelNotFoundError
from .header import TensorInfo, read_encoded, read_header
from .write_guard import WriteGuard

_SAMPLE_BYTES = 256
_TABLE = "per_layer_token_embd.weight"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}.gguf"


def shard_names(name: str) -> list[str]:
    """The names of all the files of a split model, given any one. Any other name stands alone."""
    match = _SHARD.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [shard_name(match[1], n, int(match[2])) for n in range(1, int(match[2]) + 1)]


class ModelFile:
    """An open GGUF model: its metadata and tensors. Its files stay open until `close`.

    `shards` are further files with tensors of it, as llama.cpp's `--shard` takes them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overrides: Mapping[str, Any] | None = None,
        shards: Sequence[str] = (),
    ) -> None:
        self.path = Path(path)
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self.files: dict[Path, io.FileIO] = {}
        self.guards: dict[Path, WriteGuard] = {}
        self._seeking = threading.Lock()
        try:
            self._read_shards()
            self._first = min(self.files)
            for shard in shards:
                self._add_shard(Path(shard))
            for key, value in (overrides or {}).items():
                self._override(key, value)
        except BaseException:
            self.close()
            raise

    def read(
        self, tensor: TensorInfo, into: NDArray[np.uint8] | None = None, *, start: int = 0
    ) -> NDArray[np.uint8]:
        """Read a tensor's bytes from `start` on, as far as `into` has room. Threads may share this.

        They are not mapped, so they do not stay resident.
        """
        size = tensor.nbytes - start
        data = np.empty(size, np.uint8) if into is None else into[:size]
        rest, offset = data.data, tensor.offset + start
        while rest:
            count = self._read_at(self.files[tensor.path], rest, offset)
            if not count:
                raise ModelFileError(f"{tensor.path} shrank while it was being read. Try again.")
            rest, offset = rest[count:], offset + count
        return data

    def read_ahead(self, tensor: TensorInfo, start: int, size: int) -> None:
        """Have the system start reading some of a tensor's bytes, where it takes such advice."""
        if sys.platform == "linux":
            descriptor = self.files[tensor.path].fileno()
            os.posix_fadvise(descriptor, tensor.offset + start, size, os.POSIX_FADV_WILLNEED)

    def sample(self) -> bytes:
        """A quick fingerprint: each tensor's description, and bytes from its start and middle."""
        parts, some = [], np.empty(_SAMPLE_BYTES, np.uint8)
        for name, tensor in sorted(self.tensors.items()):
            parts.append(json.dumps([name, tensor.type.name, list(tensor.shape)]).encode())
            parts += [self.read(tensor, some, start=at).tobytes() for at in (0, tensor.nbytes // 2)]
        return b"".join(parts)

    def encoded_metadata(self) -> dict[str, bytes]:
        """The metadata as it is stored, without overrides, for a copy that keeps each type."""
        with mmap.mmap(self.files[self._first].fileno(), 0, access=mmap.ACCESS_READ) as data:
            return read_encoded(data, self._first)

    def duplicate(self) -> "ModelFile":
        """The same open files, which stay open until the duplicate is closed too."""
        other = copy.copy(self)
        other.guards = {path: guard.duplicate() for path, guard in self.guards.items()}
        other.files = {path: guard.file for path, guard in other.guards.items()}
        return other

    def joined(self, other: "ModelFile", prefix: str) -> "ModelFile":
        """A view that also has another file's tensors, with a prefix. It needs no closing."""
        both = copy.copy(self)
        renamed = (dataclasses.replace(t, name=prefix + t.name) for t in other.tensors.values())
        both.tensors = self.tensors | {tensor.name: tensor for tensor in renamed}
        both.files, both.guards = other.files | self.files, other.guards | self.guards
        return both

    def check_unchanged(self) -> None:
        """Raise if a file was written to since its header was read."""
        for guard in self.guards.values():
            guard.check()

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def __enter__(self) -> "ModelFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_at(self, file: io.FileIO, into: memoryview, offset: int) -> int:
        try:
            if sys.platform != "win32":
                return os.preadv(file.fileno(), [into], offset)
            with self._seeking:
                file.seek(offset)
                return file.readinto(into)
        except OSError as error:
            raise ModelFileError(
                f"{file.name} cannot be read: {error.strerror}. Check the disk, or copy it again."
            ) from error

    def _read_shards(self) -> None:
        given = self._read_header(self.path)
        count = given[0].get("split.count", 1)
        paths = [self.path]
        if type(count) is not int or count > 1:
            paths = [self.path.with_name(name) for name in shard_names(self.path.name)]
            if type(count) is not int or len(paths) != count or self.path not in paths:
                raise ModelFileError(
                    f"{self.path} is one of {count} shards, but its name does not say which. "
                    "Give the shards their original names, like model-00001-of-00003.gguf."
                )
        if missing := [path.name for path in paths if not path.exists()]:
            raise ModelNotFoundError(
                f"{self.path} is split into {count} shards, and {len(missing)} of them cannot be "
                f"found beside it: {', '.join(missing[:8])}. Download every shard into one folder."
            )
        for number, path in enumerate(paths):
            metadata, tensors = given if path == self.path else self._read_header(path)
            if number == 0:
                self.metadata = metadata
            if len(paths) > 1 and not _is(metadata.get("split.no"), number):
                raise _mixed_shards(path, f"it is not shard {number + 1}, as its name says")
            for tensor in tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise ModelFileError(
                        f"{path} is damaged: the tensor {tensor.name} appears twice in the model. "
                        "Download it again."
                    )
        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if len(paths) > 1 and not _is(expected, len(self.tensors)):
            raise _mixed_shards(self.path, f"it has {len(self.tensors)} tensors, not {expected}")

    def _add_shard(self, path: Path) -> None:
        """A file with nothing but the table of per-layer embeddings replaces the model's own."""
        if path in self.files:
            raise InputError(f"{path} is part of the model already. Leave it out of --shard.")
        metadata, tensors = self._read_header(path)
        ours = self.metadata.get("general.architecture")
        if not tensors or str(metadata.get("general.architecture", ours)) != str(ours):
            raise ModelFileError(f"{path} holds no tensors of {self.path}. Check --shard.")
        for tensor in tensors:
            if tensor.name in self.tensors and (tensor.name != _TABLE or len(tensors) > 1):
                raise ModelFileError(
                    f"{path} has {tensor.name}, which the model has already. Check --shard."
                )
            self.tensors[tensor.name] = tensor

    def _read_header(self, path: Path) -> tuple[dict[str, Any], list[TensorInfo]]:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ModelFileError(f"{path} is not a regular file. Pass a .gguf model file.")
            if status.st_size == 0:
                raise ModelFileError(f"{path} is empty. Download or copy it again.")
            file = self.files[path] = io.FileIO(path)
            guard = self.guards[path] = WriteGuard(file)
            with guard.reading(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return read_header(data, path)
        except ModelFileError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise ModelNotFoundError(
                f"The model file {path} does not exist. Check the path, or name a Hugging Face "
                "repository with -hf or Llama.from_pretrained."
            ) from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelFileError(
                f"{path} cannot be read: {reason}. Check its path and permissions."
            ) from error

    def _override(self, key: str, value: Any) -> None:
        current = self.metadata.get(key, value)
        if type(current) is float and type(value) is int:
            with contextlib.suppress(OverflowError):
                value = float(value)
        if type(current) is not type(value):
            kind = "an array" if isinstance(current, list | np.ndarray) else type(current).__name__
            raise InputError(
                f"{key} cannot be overridden with the {type(value).__name__} {value!r}: "
                f"in {self.path} its type is {kind}. Give a value of that type."
            )
        self.metadata[key] = value


def _is(value: object, number: int) -> bool:
    return type(value) is int and value == number


def _mixed_shards(path: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"{path} does not fit its set of shards: {cause}. Download them again.")
