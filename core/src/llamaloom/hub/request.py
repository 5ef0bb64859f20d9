"""What was asked of the hub, with the environment's part filled in."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ..system.host import cache_folder
from .conversions import conversion_pins
from .records import Record

DEFAULT_REVISION = "main"
DownloadCallback = Callable[[str, int, int], None]
"""It is told a file's name, its bytes so far and its size."""


class HubAccess(TypedDict, total=False):
    """The keywords that say how to fetch a model. A local one needs only the last two."""

    revision: str | None
    token: str | None
    offline: bool
    plugins: Sequence[str]
    """Pins, which choose the plugins that convert a checkpoint."""
    progress: bool


@dataclass(frozen=True, kw_only=True)
class HubRequest:
    """A request for a repository's files, with the endpoint and the cache folders to use."""

    repo: str
    quant: str | None
    filename: str | None = None
    additional_files: tuple[str, ...] = ()
    mmproj: bool = False
    pins: tuple[str, ...] = ()
    """The pins of the plugins that convert a checkpoint."""
    revision: str
    settled: bool
    """Whether a record may answer it, with no look at the hub."""
    endpoint: str = field(repr=False)
    downloads: Path
    """huggingface_hub's cache."""
    cache: Path
    """Ours, for records and converted models."""
    local_dir: Path | None = None
    token: str | None = field(repr=False)
    offline: bool
    progress: bool = False
    on_download: DownloadCallback | None = None

    @classmethod
    def make(
        cls,
        repo: str,
        quant: str | None,
        *,
        revision: str | None = None,
        cache_dir: Path | None = None,
        token: str | None = None,
        offline: bool = False,
        plugins: Sequence[str] = (),
        **others: Any,
    ) -> "HubRequest":
        offline = offline or _is_offline()
        return cls(
            repo=repo,
            quant=quant,
            pins=conversion_pins(plugins),
            revision=revision or DEFAULT_REVISION,
            settled=offline or not revision or is_commit(revision),
            endpoint=hub_endpoint(),
            downloads=absolute(cache_dir) if cache_dir else download_cache(),
            cache=own_cache(cache_dir),
            token=token or None,  # As from `--hf-token "$UNSET"`.
            offline=offline,
            **others,
        )

    @property
    def host(self) -> str:
        """The endpoint for messages and records: without a user name and password."""
        return without_credentials(self.endpoint)

    @property
    def source(self) -> str:
        at = "" if self.revision == DEFAULT_REVISION else f" at {self.revision}"
        return f"The repository {self.repo}{at}"

    @property
    def storage(self) -> Path:
        """The repository's folder in the download cache."""
        return self.downloads / f"models--{self.repo.replace('/', '--')}"

    @property
    def record(self) -> Record:
        key = {
            "endpoint": self.host,
            "repo": self.repo,
            "quant": self.quant,
            "filename": self.filename,
            "additional_files": sorted(self.additional_files),
            "revision": self.revision,
            "downloads": str(self.downloads),
            "local_dir": self.local_dir and str(self.local_dir),
        }
        key |= {"mmproj": "yes"} if self.mmproj else {}
        key |= {"plugins": list(self.pins)} if self.pins else {}
        return Record(self.cache, self.repo, key, dated=self.local_dir is not None)

    @property
    def text_only(self) -> Record:
        """The record that exists if the repository is known to have no mmproj file."""
        key = {"endpoint": self.host, "text_only": self.repo, "revision": self.revision}
        key |= {"plugins": " ".join(self.pins)} if self.pins else {}
        return Record(self.cache / "text-only", self.repo, key)

    @property
    def begun(self) -> Record:
        """The record by which `rm` and `cache` know of a first download that did not finish."""
        key = {"repo": self.repo, "downloads": str(self.downloads)}
        return Record(self.cache / "begun", self.repo, key)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", revision))


def own_cache(cache_dir: Path | None = None) -> Path:
    return absolute(cache_dir) / "llamaloom" if cache_dir else cache_folder().absolute()


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


# These read huggingface_hub's variables as it does, because importing it takes too long.
# llama.cpp's two come first, as they do there.


def hub_endpoint() -> str:
    return (_variable("MODEL_ENDPOINT", "HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _is_offline() -> bool:
    return _variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE").upper() in ("1", "ON", "YES", "TRUE")


def download_cache() -> Path:
    user_cache = _variable("XDG_CACHE_HOME") or "~/.cache"
    home = _variable("HF_HOME") or os.path.join(user_cache, "huggingface")
    chosen = _variable("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
    return absolute(os.path.expandvars(chosen or os.path.join(home, "hub")))


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
