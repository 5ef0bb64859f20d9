"""Finds the ggml source: the pinned tree, downloaded or carried by our sdist, or another tree."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from . import pin
from .support import BuildError, cache_folder

VARIABLE = "LLAMALOOM_GGML_SOURCE"
CARRIED = Path(__file__).resolve().parent.with_name("ggml")
"""Where our sdists have the pinned tree. A clone has nothing there."""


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
    at_hand = os.environ.get(VARIABLE) or CARRIED.is_dir() or _cached_tree().is_dir()
    return () if at_hand else pin.DOWNLOAD_REQUIRES


def find_source() -> Source:
    named = os.environ.get(VARIABLE)
    tree = _named_tree(Path(named)) if named and not Path(named).is_file() else pinned_tree()
    return Source(tree, _digest(tree))


def pinned_tree() -> Path:
    """The pinned tree in the cache. Its path lasts, so that CMake can reuse its build folders."""
    named = os.environ.get(VARIABLE)
    archive = Path(named) if named and Path(named).is_file() else None
    if archive:
        _check_archive(archive)
    tree = _cached_tree()
    # uv builds the distributions side by side, and one download serves them all.
    with FileLock(tree.with_suffix(".lock")):
        if not tree.is_dir():
            with tempfile.TemporaryDirectory(dir=tree.parent) as staging:
                staged = Path(staging, "tree")
                if CARRIED.is_dir():
                    shutil.copytree(CARRIED, staged)
                else:
                    _unpack(archive or download_sdist(Path(staging)), staged)
                staged.rename(tree)
    return tree


def _cached_tree() -> Path:
    return cache_folder() / f"ggml-{pin.SHA256[:16]}"


def _named_tree(path: Path) -> Path:
    if not (path / "include" / "ggml.h").is_file():
        raise BuildError(
            f"{VARIABLE}={path} is neither a ggml tree (a folder with include/ggml.h) nor a file. "
            f"Give the absolute path of such a tree or of the {pin.REQUIREMENT} sdist, or unset it."
        )
    return path.resolve()


def download_sdist(folder: Path) -> Path:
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


def _check_archive(archive: Path) -> None:
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != pin.SHA256:
        raise BuildError(
            f"{archive} is not the {pin.REQUIREMENT} sdist: its SHA-256 is {found}, not "
            f"{pin.SHA256}. Download it again, or set {VARIABLE} to an unpacked ggml tree."
        )


def _unpack(archive: Path, tree: Path) -> None:
    """Write out ggml's folder alone, with the licence from the folder above it."""
    licence = PurePosixPath(pin.TREE).with_name("LICENSE")
    with tarfile.open(archive) as tar:
        for member in tar:
            inner = PurePosixPath(*PurePosixPath(member.name).parts[1:])
            if inner == licence:
                inner = PurePosixPath(pin.TREE, "LICENSE")
            if inner.is_relative_to(pin.TREE) and (content := tar.extractfile(member)):
                target = tree / inner.relative_to(pin.TREE)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())


def _digest(tree: Path) -> str:
    digest = hashlib.sha256()
    files = [p for part in ("include", "src") for p in (tree / part).rglob("*") if p.is_file()]
    for name in sorted(path.relative_to(tree).as_posix() for path in files):
        digest.update(name.encode() + b"\0" + (tree / name).read_bytes())
    return digest.hexdigest()
