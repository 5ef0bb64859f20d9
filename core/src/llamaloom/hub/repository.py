"""One commit of a repository: as the hub lists it, or as far as the download cache holds it."""

import abc
import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants

from ..errors import DownloadError, InputError, ModelNotFoundError, warn
from .failures import NoAnswerError, check_request, explained, offline_error, retried
from .request import HubRequest, is_commit
from .stderr import bar_class, hub_logging
from .unfinished import remove_abandoned

_CONNECT_SECONDS = 5
_NEVER_PAGES = (".gguf", ".safetensors", ".json", ".model", ".jinja")
_T = TypeVar("_T")


class Repository(abc.ABC):
    """The files of one commit of a repository."""

    commit: str
    files: Mapping[str, int | None]
    """Each file's path, with its size if that is known."""

    def __init__(self, request: HubRequest) -> None:
        self._request = request
        self._storage = request.storage
        self._reference = self._storage / "refs" / request.revision

    def get(self, file: str, local_dir: Path | None = None) -> Path:
        """The file on this machine: in `local_dir`, or else in the download cache."""
        request = self._request
        with explained(request, file):
            path = self._fetch(file, local_dir)
            if _flaw(path, self.files[file]):  # Perhaps an old copy that was damaged since.
                _discard(path)
                path = self._fetch(file, local_dir, anew=True)
            if flaw := _flaw(path, self.files[file]):
                _discard(path)
                raise DownloadError(
                    f"What {request.host} sent as {file} of {request.repo} is {flaw}. Check for a "
                    "proxy or a login page between you and the hub, and try again."
                )
        return path

    @abc.abstractmethod
    def _fetch(self, file: str, local_dir: Path | None, *, anew: bool = False) -> Path: ...


class RemoteRepository(Repository):
    """A commit as the hub lists it, whose files are downloaded on demand."""

    def __init__(self, request: HubRequest) -> None:
        super().__init__(request)
        if request.offline:
            raise offline_error(request)
        # huggingface_hub hands this pair to httpx: seconds to connect, and to answer.
        timeout: Any = (_CONNECT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
        with explained(request), hub_logging(shown=request.progress):
            api = huggingface_hub.HfApi(request.endpoint, token=request.token)
            info = retried(
                lambda: api.model_info(
                    request.repo, revision=request.revision, files_metadata=True, timeout=timeout
                )
            )
            self.files = {
                f.rfilename: f.size for f in info.siblings or () if _is_inside(f.rfilename)
            }
            # Files are fetched by commit, or a push in between could mix two models.
            self.commit = info.sha if info.sha and is_commit(info.sha) else request.revision

    def remember_revision(self) -> None:
        """Note the revision's commit in the download cache, as fetching by its name would have."""
        if not is_commit(self.commit) or is_commit(self._request.revision):
            return
        # Other programs read it at any moment.
        temporary = self._storage / f".llamaloom-{os.urandom(8).hex()}.ref"
        with contextlib.suppress(OSError):
            if (self._storage / "snapshots" / self.commit).is_dir():
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_text(self.commit)
                temporary.replace(self._reference)
        with contextlib.suppress(OSError):
            temporary.unlink()

    def _fetch(self, file: str, local_dir: Path | None, *, anew: bool = False) -> Path:
        request, size = self._request, self.files[file]

        def report(done: int) -> None:
            if request.on_download:
                request.on_download(file, min(done, size or done), size or done)

        remove_abandoned(self._storage)
        with hub_logging(shown=request.progress):
            path = huggingface_hub.hf_hub_download(
                request.repo,
                file,
                revision=self.commit,
                endpoint=request.endpoint,
                token=request.token,
                cache_dir=request.downloads,
                local_dir=local_dir,
                force_download=anew,  # Or it would link the same blob of its shared store again.
                tqdm_class=bar_class(report, shown=request.progress),
            )
        return Path(path)


class CachedRepository(Repository):
    """A commit as far as the download cache holds it."""

    def __init__(self, request: HubRequest) -> None:
        super().__init__(request)
        self.commit = request.revision
        with contextlib.suppress(OSError, ValueError):
            self.commit = self._reference.read_text().strip() or request.revision
        self._snapshot = self._storage / "snapshots" / self.commit
        paths = self._snapshot.rglob("*") if os.path.isdir(self._snapshot) else ()
        self.files = {
            path.relative_to(self._snapshot).as_posix(): None
            for path in paths
            if os.path.isfile(path)
        }

    def _fetch(self, file: str, local_dir: Path | None, *, anew: bool = False) -> Path:
        path = self._snapshot / file
        if not path.exists():
            raise ModelNotFoundError(f"{path} was damaged. Download it again.")
        if local_dir is None:
            return path
        copy = local_dir / file
        temporary = copy.with_name(f".llamaloom-{os.urandom(8).hex()}.copy")
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(path, temporary)
            return temporary.replace(copy)
        finally:
            temporary.unlink(missing_ok=True)


def from_repository(
    request: HubRequest,
    take: Callable[[Repository], _T],
    recorded: Callable[[], _T | None] = lambda: None,
    *,
    quiet: bool = False,
) -> _T:
    """What `take` gets from the hub. If the hub will not answer, what the caches can give.

    As in huggingface_hub, a cached copy also serves when the hub refuses access.
    """
    check_request(request)
    remote = None
    try:
        remote = RemoteRepository(request)
        taken = take(remote)
    except NoAnswerError as error:
        try:
            taken = recorded() or take(CachedRepository(request))
        except (ModelNotFoundError, InputError):  # The hub may well have what the cache lacks.
            raise error from error.__cause__
        if remote and not taken:  # The hub has listed something, and then failed to send it.
            raise
        if not (request.offline or quiet):
            warn(
                f"{error.cause} The copy of {request.repo} in the cache is used, which may not be "
                "the latest.",
                stacklevel=4,
            )
        return taken
    remote.remember_revision()
    return taken


def _is_inside(file: str) -> bool:
    """A mirror's listing must not lead out of the folder that is downloaded to."""
    return not {"", ".", ".."} & set(file.replace("\\", "/").split("/")) and file[1:2] != ":"


def _flaw(path: Path, expected_size: int | None) -> str | None:
    with path.open("rb") as file:
        start, size = file.read(256), os.fstat(file.fileno()).st_size
    opening = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if path.suffix in _NEVER_PAGES and opening.startswith((b"<!doctype", b"<html", b"<head")):
        return "a web page"
    if opening.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer"
    if path.suffix == ".gguf" and not start.startswith(b"GGUF"):
        return "not a GGUF file"
    if expected_size not in (None, size):
        return f"{size:,} bytes long, not {expected_size:,}"
    return None


def _discard(path: Path) -> None:
    """Remove a downloaded file with its blob, which the cache would otherwise link again."""
    if path.is_symlink() and "blobs" in path.readlink().parts:
        (path.parent / path.readlink()).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
