"""A pipeline's input as text, through to each kind of output. The first byte chooses both."""

from collections.abc import Iterator
from pathlib import Path

from ._jobs import OUTPUTS, run_job

MAX_BYTES = 400
WORDS = [b"text", b'""', b"\r\n", b"sep=", b"\xef\xbb\xbf", b"\\ud800", b"1e400", b"NaN", b"[" * 70]
WORDS += [b"null", b"true", b"{}", b"[]", b"9" * 20, b'{"a":']
_SUFFIXES = ["jsonl", "json", "csv", "tsv", "txt"]
_SEEDS = [
    b'{"text": "a", "n": [1, 2.50]}\n{"text": "out", "n": {"a": null}}\n{"n": [true]}\n[\n',
    b'Title\n\nid;text;\n1;"a ""b""\nc";\n2;=\xe9\n3;"a" b;c;d\n',
    "id\ttext\r\n1\té\r\n".encode("utf-16"),
    b'[{"text": "a", "n": [1.10]},\n "b", 7]',
    b"sep=|\ntext|n\na|1\n",
]


def seeds(folder: Path) -> Iterator[bytes]:
    return (bytes([n]) + seed for n in range(len(_SUFFIXES) * len(OUTPUTS)) for seed in _SEEDS)


def run(data: bytes, folder: Path) -> None:
    output, suffix = divmod(sum(data[:1]), len(_SUFFIXES))
    (path := folder / f"in.{_SUFFIXES[suffix]}").write_bytes(data[1:])
    run_job(path, f"out.{OUTPUTS[output % len(OUTPUTS)]}", restart=True)
