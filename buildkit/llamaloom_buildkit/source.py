"""Finds the ggml source: the pinned download, an offline copy of it, or another tree."""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from . import pin
from .support import BuildError, cache_folder

VARIABLE = "LLAMALOOM_GGML_SOURCE"


@dataclass(frozen=True)
class Source:
    tree: Path
    digest: str
    """Of the tree's code. Libraries with different digests must not share a process."""

    def licence(self) -> str:
        """Within llama.cpp, the tree has its parent's."""
        for folder in self.tree, self.tree.parent:
            if (folder / "LICENSE").is_file():
                return (folder / "LICENSE").read_text(encoding="utf-8")
        raise BuildError(f"{self.tree} has no LICENSE, which a wheel must carry. Put it back.")


def download_requires() -> tuple[str, ...]:
    at_hand = os.environ.get(VARIABLE) or _pinned_tree().is_dir()
    return () if at_hand else pin.DOWNLOAD_REQUIRES


def find_source() -> Source:
    named = os.environ.get(VARIABLE)
    tree = _named_tree(Path(named)) if named else _pinned_tree()
    if not tree.is_dir():
        with tempfile.TemporaryDirectory() as folder:
            _unpack(_download(Path(folder)), tree)
    return Source(tree, _digest(tree))


def _pinned_tree() -> Path:
    return cache_folder() / f"ggml-{pin.SHA256[:16]}"


def _named_tree(path: Path) -> Path:
    if path.is_file():
        tree = _pinned_tree()
        _unpack(path, tree)
        return tree
    if not (path / "include" / "ggml.h").is_file():
        raise BuildError(
            f"{VARIABLE}={path} is neither a ggml tree (a folder with include/ggml.h) nor a file. "
            f"Give the absolute path of such a tree or of the {pin.REQUIREMENT} sdist, or unset it."
        )
    return path.resolve()


def _download(folder: Path) -> Path:
    """Fetch with pip, so that the user's index, proxy and certificate settings hold."""
    requirements = folder / "requirements.txt"
    requirements.write_text(f"{pin.REQUIREMENT} --hash=sha256:{pin.SHA256}\n")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", ":all:"]
    command += ["--no-build-isolation", "-r", str(requirements), "-d", str(folder)]
    # The frontend's settings for our own build backend would be taken for those of the sdist's.
    hooks = ("_PYPROJECT_HOOKS_", "PEP517_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hooks)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        reason = "\n".join(done.stderr.strip().splitlines()[-15:])
        raise BuildError(
            f"pip could not download the ggml source ({pin.REQUIREMENT}). Check the network and "
            f"pip's index settings, or set {VARIABLE} to a copy of that sdist. pip said:\n{reason}"
        )
    return next(folder.glob("*.tar.gz"))


def _unpack(archive: Path, tree: Path) -> None:
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != pin.SHA256:
        raise BuildError(
            f"{archive} is not the {pin.REQUIREMENT} sdist: its SHA-256 is {found}, not "
            f"{pin.SHA256}. Download it again, or set {VARIABLE} to an unpacked ggml tree."
        )
    if tree.is_dir():
        return
    with tempfile.TemporaryDirectory(dir=tree.parent) as staging, tarfile.open(archive) as tar:
        unpacked = Path(staging, "tree")
        parents_licence = PurePosixPath(pin.TREE).with_name("LICENSE")
        for member in tar:
            inner = PurePosixPath(*PurePosixPath(member.name).parts[1:])
            if inner.is_relative_to(pin.TREE) and (content := tar.extractfile(member)):
                target = unpacked / inner.relative_to(pin.TREE)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())
            elif inner == parents_licence and (content := tar.extractfile(member)):
                Path(staging, "LICENSE").write_bytes(content.read())
        (unpacked / "LICENSE").write_text(Source(unpacked, "").licence(), encoding="utf-8")
        try:
            unpacked.rename(tree)
        except OSError:
            if not tree.is_dir():  # Otherwise a build beside this one got there first.
                raise


def _digest(tree: Path) -> str:
    digest = hashlib.sha256()
    files = [p for part in ("include", "src") for p in (tree / part).rglob("*") if p.is_file()]
    for name in sorted(path.relative_to(tree).as_posix() for path in files):
        digest.update(name.encode() + b"\0" + (tree / name).read_bytes())
    return digest.hexdigest()
