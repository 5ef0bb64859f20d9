"""Removes unfinished downloads, which huggingface_hub cannot resume in another process."""

import contextlib
import os
import re
from pathlib import Path

from ..system.locks import lock

_UNFINISHED = re.compile(r"(?P<etag>\w+)\.[0-9a-f]{8}\.incomplete")


def remove_abandoned(storage: Path) -> None:
    """Those that killed processes left in a repository's folder. A live one holds a lock."""
    for path in (storage / "blobs").glob("*.incomplete"):
        if match := _UNFINISHED.fullmatch(path.name):
            held = storage.parent / ".locks" / storage.name / f"{match['etag']}.lock"
            with contextlib.suppress(OSError):
                held.parent.mkdir(parents=True, exist_ok=True)
                with held.open("ab") as file:
                    lock(file, wait=False)
                    path.unlink()


def remove_own() -> None:
    """Those of this process's threads, when it exits without waiting for them."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if _UNFINISHED.fullmatch(os.path.basename(file.path)):
                os.unlink(file.path)
