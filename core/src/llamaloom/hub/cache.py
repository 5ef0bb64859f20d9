"""Lists and removes what llamaloom has converted and downloaded."""

import contextlib
import dataclasses
import fnmatch
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..config.validation import checked
from ..errors import InputError
from ..system.host import cache_folder


@dataclass(frozen=True)
class CacheEntry:
    """A converted model or a downloaded repository in the cache."""

    name: str
    kind: Literal["converted", "download"]
    path: Path
    size: int


def list_cache() -> list[CacheEntry]:
    """Converted models, and the repositories that llamaloom put in huggingface-hub's cache."""
    entries = [
        CacheEntry(path.stem.rpartition("-")[0], "converted", path, disk_size([path]))
        for path in sorted((cache_folder() / "models").glob("*.gguf"))
    ]
    return entries + [
        CacheEntry(repo, "download", folder, disk_size(folder.rglob("*")))
        for repo, folder in sorted(set(_repositories()))
    ]


@checked
def clear_cache(names: Sequence[str] = (), *, downloads: bool = False) -> list[CacheEntry]:
    """Remove the entries with one of `names` in theirs, by default all, and return them.

    Downloads go only if `downloads` is set, because other programs share them.
    """
    from ..convert.gguf.output import remove_leftovers

    entries = [entry for entry in list_cache() if downloads or entry.kind == "converted"]
    for name in names:
        if not any(_matches(entry, name) for entry in entries):
            hint = "" if downloads else " Downloads are removed only with --downloads."
            raise InputError(f"Nothing in the cache is named {name!r}.{hint}")
    entries = [e for e in entries if not names or any(_matches(e, name) for name in names)]
    remove_leftovers(cache_folder() / "models")
    for entry in entries:
        remove_entry(entry)
    return entries


def remove_entry(entry: CacheEntry) -> int:
    """Return its size."""
    try:
        if entry.kind == "download":
            remove_repository(entry.path)
        else:
            entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{entry.path} cannot be removed: {error.strerror or error}.") from None
    return entry.size


def _matches(entry: CacheEntry, name: str) -> bool:
    return bool(name) and fnmatch.fnmatchcase(entry.name.lower(), f"*{name.lower()}*")


def _repositories() -> Iterator[tuple[str, Path]]:
    cache = cache_folder()
    for record in *cache.glob("records/*.json"), *cache.glob("begun/records/*.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            key = json.loads(record.read_bytes())["key"]
            folder = Path(key["downloads"], "models--" + key["repo"].replace("/", "--"))
            if (folder / "snapshots").is_dir():
                yield key["repo"], folder


def remove_repository(folder: Path) -> None:
    """Large files may lie in a store for the whole cache, which only huggingface_hub can sweep."""
    from huggingface_hub import scan_cache_dir

    from .stderr import hub_logging

    if (folder.parent / "blobs").is_dir():
        with hub_logging(shown=False):
            cache = scan_cache_dir(folder.parent)
            # A fork has the same commits, and must stay.
            own = frozenset(repo for repo in cache.repos if repo.repo_path.name == folder.name)
            commits = [revision.commit_hash for repo in own for revision in repo.revisions]
            dataclasses.replace(cache, repos=own).delete_revisions(*commits).execute()
    if folder.exists():
        shutil.rmtree(folder)


def disk_size(paths: Iterable[Path]) -> int:
    """Links are followed, and each file counts once."""
    return sum(file.stat().st_size for file in {path.resolve() for path in paths if path.is_file()})
