"""The file format of saved states: tokens and their KV cache. docs/state.md describes it."""

import contextlib
import hashlib
import itertools
import json
import os
import secrets
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ...config.options import LoadOptions
from ...errors import StateError
from ...ggml.types import TYPES_BY_NAME
from ...memory import common_length
from ...modelfile import ModelFile
from ...runtime.kv_cache import KVSnapshot
from ...runtime.planning.scheduler import PlannedModel
from ...system.files import copy_permissions
from ..multimodal.image_spans import has_image_tokens

VERSION = 3
"""Only a state with `draft_sizes` needs it. Version 1 has the values of latent layers too."""
_MAGIC = b"LLOOMSTA"
_START = struct.Struct("<8sII")  # The magic, the version and the size of the header.
_CHECKSUM_BYTES = 32
_MAX_HEADER_BYTES = 256 << 20
TypeName = Literal[
    "F32", "F16", "BF16", "F8_E4M3", "Q8_0", "Q4_0", "Q4_1", "IQ4_NL", "Q5_0", "Q5_1"
]


class NewerFormatError(StateError):
    """A state has a newer format than this release reads, and may well be undamaged."""


class Header(BaseModel):
    """The JSON header of a state file."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str
    weights: str | None = None
    encoder: str | None = None
    """These three are a `StateIdentity`'s. A state that lacks one is not checked against it."""
    tokens: list[NonNegativeInt] = Field(fail_fast=True)
    length: NonNegativeInt
    """How many of the tokens the KV snapshot covers."""
    recurrent: bool
    key_type: TypeName
    value_type: TypeName
    sizes: list[NonNegativeInt] = Field(max_length=1 << 16, fail_fast=True)
    draft_sizes: list[NonNegativeInt] = Field([], max_length=1 << 16, fail_fast=True)
    seed: NonNegativeInt | None = None
    short_rope: bool = False
    """Whether its keys are known to be rotated with LongRoPE's short factors."""

    def usable(self, tokens: Sequence[int]) -> int:
        """How many of these tokens the KV snapshot covers."""
        shared = min(self.length, common_length(self.tokens, tokens))
        return 0 if self.recurrent and shared < self.length else shared


@dataclass(frozen=True)
class StateIdentity:
    """The digests that tell a model's states from another's."""

    model: str
    """Of the settings that shape its KV cache, and of samples of its weights."""
    weights: str
    """Of every weight, with those of the adapters that are on."""
    encoder: Callable[[], str] | None = None
    """Of every weight of its vision encoder, which only a state with images needs."""
    short_rope_limit: int = 0
    """See `ModelTraits.short_rope_limit`."""

    def takes_short_rope(self, length: int) -> bool:
        return 0 < length <= self.short_rope_limit

    def matches(self, header: Header) -> bool:
        if header.encoder and self.encoder and header.encoder != self.encoder():
            return False
        return header.model == self.model and header.weights in (None, self.weights)


class State:
    """A saved state: tokens and their KV cache. The constructor takes a state file's bytes."""

    def __init__(self, llama_state: bytes) -> None:
        if not isinstance(llama_state, bytes | bytearray | memoryview):
            raise StateError(f"A state is made from its bytes, not from {llama_state!r:.40}.")
        self.llama_state = bytes(llama_state)
        self._source = "The state"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "State":
        with _blaming(path, "read"), open(path, "rb") as file:
            _header_size(start := file.read(_START.size), os.fspath(path))
            state = cls(start + file.read())
        state._source = os.fspath(path)
        return state

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file gets its name only when it is whole, and replaces nothing but a state."""
        path = Path(os.path.realpath(path))
        with _blaming(path, "written"):
            empty = not path.exists() or (path.is_file() and not path.stat().st_size)
            if not (empty or holds_state(path)):
                raise StateError(
                    f"{path} is not a llamaloom state, and is not written over. Name another file."
                )
            with replacing(path, keep_permissions=not empty) as file:
                file.write(self.llama_state)
                file.flush()
                os.fsync(file.fileno())

    @property
    def input_ids(self) -> NDArray[np.intc]:
        """A part of an image is -1."""
        return np.array([t if t < 1 << 31 else -1 for t in header_of(self).tokens], np.intc)

    @property
    def n_tokens(self) -> int:
        return len(header_of(self).tokens)

    @property
    def llama_state_size(self) -> int:
        return len(self.llama_state)

    def __bytes__(self) -> bytes:
        return self.llama_state


def pack_state(
    identity: StateIdentity, tokens: list[int], snapshot: KVSnapshot, *, seed: int | None = None
) -> State:
    header = {
        "model": identity.model,
        "weights": identity.weights,
        "tokens": tokens,
        "length": snapshot.length,
        "recurrent": snapshot.recurrent,
        "key_type": snapshot.key_type.name,
        "value_type": snapshot.value_type.name,
        "sizes": [part.size for part in snapshot.parts],
        "seed": seed,
    }
    if identity.encoder and has_image_tokens(tokens):
        header["encoder"] = identity.encoder()
    if identity.takes_short_rope(snapshot.length):
        header["short_rope"] = True
    if snapshot.draft_parts:
        header["draft_sizes"] = [part.size for part in snapshot.draft_parts]
    version = VERSION if snapshot.draft_parts else 2
    text = json.dumps(header, separators=(",", ":")).encode()
    pieces: list[bytes | memoryview] = [_START.pack(_MAGIC, version, len(text)), text]
    pieces += [part.data for part in (*snapshot.parts, *snapshot.draft_parts)]
    checksum = hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    return State(b"".join([*pieces, checksum.digest()]))


def unpack_state(state: State, identity: StateIdentity) -> tuple[Header, KVSnapshot | None]:
    """Check all of a state, and that it is the model's.

    The snapshot is None if it may have either of LongRoPE's factors, so the tokens must run again.
    """
    if not isinstance(state, State):
        raise StateError(f"Expected a state from save_state, not {state!r:.40}.")
    header, data = header_of(state), memoryview(state.llama_state)
    body = data[:-_CHECKSUM_BYTES]
    start = _START.size + _header_size(state.llama_state, state._source)
    if hashlib.sha256(body).digest() != data[-_CHECKSUM_BYTES:]:
        raise _damaged(state._source, "its checksum is wrong")
    sizes, count = header.sizes + header.draft_sizes, len(header.sizes)
    if start + sum(sizes) != len(body) or header.length > len(header.tokens):
        raise _damaged(state._source, "its sizes do not add up")
    if not identity.matches(header):
        raise StateError(
            f"{state._source} is of another model, or of other adapters, RoPE settings, "
            "--swa-full, metadata overrides or vision encoder. Load it where it was saved, or make "
            "it again."
        )
    if identity.takes_short_rope(header.length) != header.short_rope:
        return header, None
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=start))
    parts = [np.frombuffer(body[first:end], np.uint8) for first, end in bounds]
    types = TYPES_BY_NAME[header.key_type], TYPES_BY_NAME[header.value_type]
    _, version, _ = _START.unpack_from(data)
    return header, KVSnapshot(
        header.length,
        header.recurrent,
        *types,
        parts[:count],
        latent_values=version == 1,
        draft_parts=parts[count:],
    )


def header_of(state: State) -> Header:
    size = _header_size(state.llama_state, state._source)
    return _parse(state.llama_state[_START.size : _START.size + size], state._source)


def read_header(file: BinaryIO) -> Header:
    size = min(_header_size(file.read(_START.size), file.name), os.fstat(file.fileno()).st_size)
    return _parse(file.read(size), file.name)


def identify(file: ModelFile, planned: PlannedModel, options: LoadOptions) -> str:
    """A digest of what shapes a model's KV cache. Changing it would orphan every saved state."""
    plan, directions = planned.plan, planned.definition.directions
    settings = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.metadata.items()
        if key.startswith(plan.model.architecture + ".")
    }
    overrides = {f"{plan.model.architecture}.{k}": v for k, v in options.config_overrides().items()}
    digest = hashlib.sha256(json.dumps(settings | overrides, sort_keys=True, default=str).encode())
    digest.update(file.sample())
    if directions is not None:
        digest.update(directions.tobytes())
    if options.swa_full and any(layer.window for layer in plan.kv_cache.attentions):
        digest.update(b"swa_full")
    return digest.hexdigest()


def holds_state(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@contextlib.contextmanager
def replacing(path: Path, *, keep_permissions: bool = False) -> Iterator[BinaryIO]:
    """A new file that gets its name only when it is whole.

    It spells out a prompt, so it is for its owner alone.
    """
    partial = path.with_name(f".llamaloom-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            yield file
        if keep_permissions:
            copy_permissions(path, partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _header_size(start: bytes, source: str) -> int:
    if len(start) < _START.size or not start.startswith(_MAGIC):
        raise StateError(
            f"{source} is not a llamaloom state. llama.cpp's session files cannot be read. "
            "Name another file."
        )
    _, version, size = _START.unpack_from(start)
    if not 1 <= version <= VERSION:
        raise NewerFormatError(
            f"{source} has the format version {version}, and this release reads 1 to {VERSION}. "
            "Upgrade llamaloom, or make the state again."
        )
    if size > _MAX_HEADER_BYTES:
        raise _damaged(source, f"its header has {size:,} bytes, over {_MAX_HEADER_BYTES:,}")
    return int(size)


def _parse(text: bytes, source: str) -> Header:
    try:
        return Header.model_validate_json(text)
    except ValidationError:
        raise _damaged(source, "its header cannot be read") from None


def _damaged(source: str, cause: str) -> StateError:
    return StateError(f"{source} is damaged: {cause}. Delete it, and make it again.")


@contextlib.contextmanager
def _blaming(path: str | os.PathLike[str], verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"{path} cannot be {verb}: {error.strerror or error}. Check its folder and permissions."
        ) from error
