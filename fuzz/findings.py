"""Keeps the first input of each kind of failure, with a report beside it."""

import hashlib
import traceback
from pathlib import Path


def record(folder: Path, kind: str, data: bytes, report: str) -> None:
    path = folder / hashlib.sha256(kind.encode(errors="replace")).hexdigest()[:12]
    if not path.exists():
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(f"{kind}\n{report}", errors="replace")


def kind_of(error: BaseException) -> str:
    """Its type and the last of our lines that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if "/src/llamaloom" in frame.filename] or frames)[-1]
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"


def listed(folder: Path) -> list[str]:
    """libFuzzer writes inputs here too. They have no report, and are named for their failure."""
    lines = []
    for path in sorted(path for path in folder.iterdir() if not path.suffix):
        report = path.with_suffix(".txt")
        kind = report.read_text().partition("\n")[0] if report.exists() else path.name.split("-")[0]
        lines.append(f"{kind}: {path}")
    return lines
