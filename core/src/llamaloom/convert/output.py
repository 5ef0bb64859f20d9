"""A file that gets its name only when it is whole."""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import ConversionError

_TEMPORARY = ".llamaloom-{}.partial"


@contextlib.contextmanager
def atomic_output(path: Path, *, size: int) -> Iterator[BinaryIO]:
    """Yield a temporary file to append to. `size` is the number of bytes expected, for messages."""
    temporary = path.parent / _TEMPORARY.format(secrets.token_hex(8))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise ConversionError(f"{path} is a folder. Give the name of a .gguf file to write.")
        _remove_leftovers(path.parent)
        with temporary.open("ab") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = f"there is no room on the disk for its {size / 1e6:,.1f} MB ({error.strerror})"
            remedy = "Free some space, or use a folder on another disk."
        else:
            cause = error.strerror or str(error)
            remedy = "Check the folder's permissions, or use another folder."
        raise ConversionError(f"{path} cannot be written: {cause}. {remedy}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _remove_leftovers(folder: Path) -> None:
    """A writer locks its file before the first byte, and the lock dies with its process."""
    for leftover in folder.glob(_TEMPORARY.format("*")):
        with contextlib.suppress(OSError), leftover.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:
                leftover.unlink()
