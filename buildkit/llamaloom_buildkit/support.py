"""What every build step needs: its error, the cache folder and a way to run programs."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


class BuildError(SystemExit):
    """Ends the build with a message and no traceback, which would bury it in pip's output."""

    def __init__(self, message: str) -> None:
        super().__init__(f"llamaloom cannot be built: {message}")


def cache_folder() -> Path:
    """Where the ggml source and build folders are kept, so that a second install is quick."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("LLAMALOOM_CACHE") or Path(user_cache, "llamaloom"), "build")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # Containers often build as a user with no home.
    if not os.access(folder, os.W_OK):
        return Path(tempfile.mkdtemp(prefix="llamaloom-build-"))
    return folder.resolve()


def succeeds(command: Sequence[str | Path]) -> bool:
    """Run a program with its output in the build log."""
    sys.stdout.flush()
    try:
        return subprocess.run(command, check=False).returncode == 0
    except OSError as error:
        print(error)
        return False


def write_if_changed(path: Path, content: bytes) -> None:
    """Leave an unchanged file's time alone, so that it is not compiled again."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
