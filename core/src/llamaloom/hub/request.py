"""What was asked of the hub, with the environment's part filled in."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from .records import Record

DEFAULT_REVISION = "main"


@dataclass(frozen=True, kw_only=True)
class Request:
    repo: str
    quant: str | None
    filename: str | None = None
    additional_files: tuple[str, ...] = ()
    mmproj: bool = False
    revision: str
    endpoint: str = field(default_factory=lambda: hub_endpoint(), repr=False)
    downloads: Path
    """huggingface_hub's cache."""
    cache: Path
    """Ours, for records and converted models."""
    local_dir: Path | None = None
    token: str | None = field(repr=False)
    offline: bool
    progress: bool

    @property
    def host(self) -> str:
        """The endpoint for messages and records: without a user name and password."""
        return without_credentials(self.endpoint)

    @property
    def source(self) -> str:
        at = "" if self.revision == DEFAULT_REVISION else f" at {self.revision}"
        return f"The repository {self.repo}{at}"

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
        return Record(self.cache, self.repo, key, dated=self.local_dir is not None)

    @property
    def text_only(self) -> Record:
        """It exists if the repository is known to have no projector."""
        key = {"endpoint": self.host, "text_only": self.repo, "revision": self.revision}
        return Record(self.cache / "text-only", self.repo, key)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


# These read huggingface_hub's variables as it does, because importing it takes too long.


def hub_endpoint() -> str:
    chosen = os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT")
    return (chosen or "https://huggingface.co").rstrip("/")


def hub_is_offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def hub_cache() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or os.path.join(user_cache, "huggingface")
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return absolute(os.path.expandvars(chosen or os.path.join(home, "hub")))


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
