"""Converts a checkpoint once, and again when it or the converter changes."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ConversionError, LlamaloomError, warn
from .records import Record, cache_name, records_of

if TYPE_CHECKING:
    from ..plugins import Plugins

CONVERTER_VERSION = 2
"""Raise it when a checkpoint's conversion changes in a way that changes results.

The records of version 1 do not state it.
"""


def pinned_plugins(pins: Sequence[str]) -> "Plugins":
    from ..plugins import installed_plugins

    return installed_plugins().pinned(pins)


def conversion_pins(pins: Sequence[str]) -> tuple[str, ...]:
    """Those of a user's pins that can change a converted file, with the installed versions."""
    return pinned_plugins(pins).conversion_pins() if pins else ()


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The GGUF file of the checkpoint at `origin`, which is plain JSON, and that file's record."""

    name: str
    origin: object
    quant: str
    cache: Path
    local_dir: Path | None
    mmproj: bool = False
    pins: tuple[str, ...] = ()
    """From `conversion_pins`. Each choice of them has a file of its own in the cache."""

    @property
    def output(self) -> Path:
        """A new state replaces the old one's file, so the cache does not grow with each change."""
        if self.local_dir is not None:
            return self.local_dir / f"{self._label}.gguf"
        key = [self.origin, self.quant, *self.pins]
        return self.cache / "models" / f"{cache_name(self._label, key)}.gguf"

    def outdated_state(self) -> Any:
        """The state from which an older converter made the file, or None if none did."""
        source = self._record.source()
        if not isinstance(source, dict) or source.get("origin") != self.origin:
            return None
        version = source.get("converter", 1)
        outdated = isinstance(version, int) and version < CONVERTER_VERSION
        return source.get("state") if outdated else None

    def make(
        self,
        state: object,
        checkpoint: Callable[[], Path],
        *,
        progress: bool,
        complete: bool = True,
        unchanged: Callable[[Any], bool] | None = None,
    ) -> Path:
        """The file for the checkpoint as of `state`, which is plain JSON.

        `checkpoint` gives its folder, and is called only if there is converting to do. If that is
        not `complete`, the file is outdated from the start. An older converter's file serves if it
        cannot be made again, provided that its state is equal, or passes `unchanged`.
        """
        source = {"origin": self.origin, "state": state}
        source |= {"plugins": list(self.pins)} if self.pins else {}
        current = source | {"converter": CONVERTER_VERSION}
        if self._record.load(current) or (not complete and self._record.load(source)):
            return self.output
        try:
            self._convert(current if complete else source, checkpoint, progress=progress)
        except LlamaloomError as error:
            old = self.outdated_state()
            if old is None or not (unchanged(old) if unchanged else old == state):
                raise
            self.warn_outdated(f"It cannot be converted again: {error}")
        return self.output

    def warn_outdated(self, advice: str) -> None:
        warn(
            f"{self.output} may lack settings of its checkpoint, such as max_seq_length and the "
            f"sampling defaults. {advice}"
        )

    @property
    def _label(self) -> str:
        return f"{'mmproj-' * self.mmproj}{self.name}-{self.quant}"

    @property
    def _record(self) -> Record:
        key = {"output": str(self.output)}
        return Record(self.cache, self._label, key, dated=self.local_dir is not None)

    def _convert(
        self, source: dict[str, Any], checkpoint: Callable[[], Path], *, progress: bool
    ) -> None:
        from ..convert.hf.checkpoint import convert_checkpoint
        from ..convert.quantize.quant_types import find_quant

        find_quant(self.quant)
        _check_writable(self.output.parent)
        with self._record.locked():
            if self._record.load(source):
                return
            # Other names, such as the one with its `:QUANT`, must still need no look at the hub.
            upgrading = self.outdated_state() == source["state"]
            requests = records_of(self.cache, self.output) if upgrading else []
            convert_checkpoint(
                checkpoint(),
                self.output,
                quant=self.quant,
                name=self.name,
                plugins=pinned_plugins(self.pins),
                mmproj=self.mmproj,
                mtp=self.outdated_state() is None,  # Or the old file's states would not load.
                progress=progress,
            )
            self._record.save([self.output], source)
            for record, files in requests:
                record.save(files)


def _check_writable(folder: Path) -> None:
    """Find this out before the weights are downloaded."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConversionError(
            f"The converted model cannot be saved in {folder}: {error.strerror}. "
            "Check its permissions, or choose another folder (LLAMALOOM_CACHE, cache_dir or "
            "local_dir)."
        ) from error
