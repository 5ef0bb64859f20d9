"""A pipeline's journal, of a job that was killed and of one that ended.

After a first byte of 0 or 1 come edits to its values. Any other input is the file itself.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from llamaloom.pipeline.journal import Journal

from ._jobs import run_job
from ._values import edited

MAX_BYTES = 600
_KEYS = ["format", "output", "records", "written", "failed", "pipeline", "input", "text"]
_sound: list[bytes] = []


def seeds(folder: Path) -> Iterator[bytes]:
    (source := folder / "in.jsonl").write_text('{"text": "a"}\n{"text": "out"}\n[\n{"n": 1}\n')
    for finish in mock.Mock(), Journal.finish:
        with mock.patch.object(Journal, "finish", finish):
            run_job(source, "out.csv", restart=True)
        _sound.append((folder / ".out.csv.journal").read_bytes())
    return iter([*_sound, b"\0\1\2\3", b"\1\1\2\3"])


def run(data: bytes, folder: Path) -> None:
    if data[:1] in (b"\0", b"\1"):
        sound: list[Any] = list(map(json.loads, _sound[data[0]].splitlines()))
        entries = edited(sound, data[1:13], _KEYS, [{"a": 1}, ["a"]])
        data = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
    (folder / ".out.csv.journal").write_bytes(data)
    run_job(folder / "in.jsonl", "out.csv", restart=False)
