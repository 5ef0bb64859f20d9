"""A model's name as users write it: a path, `owner/name[:QUANT]` or a hub URL."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ..errors import InputError
from .local import split_folder
from .request import DEFAULT_REVISION, hub_endpoint, without_credentials

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_REPOSITORY = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(_REPOSITORY + r"(?<!\.gguf)(@(?P<revision>[\w./-]+))?")
_PAGE = re.compile(_REPOSITORY + r"/(tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<file>.+))?")


@dataclass(frozen=True)
class ModelName:
    """A model in a repository, or with `local` the conversion of a checkpoint's folder."""

    source: str
    quant: str | None = None
    filename: str | None = None
    revision: str | None = None
    """None is the default branch."""
    local: bool = False

    @property
    def tag(self) -> str:
        return self.filename or self.quant or ""

    @property
    def stem(self) -> str:
        """The name without its tag."""
        return f"{self.source}@{self.revision}" if self.revision else self.source

    def __str__(self) -> str:
        return f"{self.stem}:{self.tag}" if self.tag else self.stem


def split_tag(text: str) -> tuple[str, str]:
    """`name[:tag]` in its parts. Ollama's `latest` is no tag."""
    match = re.fullmatch(r"(.+):([\w.-]+|[^:\\]+\.gguf)", text, re.DOTALL)
    stem, tag = match.groups() if match else (text, "")
    return stem, "" if tag.lower() == "latest" else tag


def tagged(source: str, tag: str, revision: str | None = None, *, local: bool = False) -> ModelName:
    revision = None if revision == DEFAULT_REVISION else revision
    if tag.endswith(".gguf"):
        return ModelName(source, None, tag, revision, local)
    return ModelName(source, tag.upper() or None, None, revision, local)


def is_path(text: str) -> bool:
    """Whether a user's name for a model is a path, which need not exist."""
    if os.path.lexists(text) or split_folder(text)[0] or os.path.isabs(text):
        return True
    return text.startswith((".", "~")) or (text.endswith(".gguf") and not _hub_like(text))


def hub_name(text: str) -> ModelName | None:
    """The model that `owner/name[@REV][:QUANT]` or a hub URL names. No file is looked at."""
    path = _url_path(text)
    if path is not None and (page := _PAGE.fullmatch(path)):
        file = unquote(page["file"] or "")
        return tagged(
            page["repo"], file if file.endswith(".gguf") else "", unquote(page["revision"])
        )
    stem, tag = split_tag(text if path is None else path)
    if match := _NAME.fullmatch(stem):
        return tagged(match["repo"], tag, match["revision"])
    if path is not None:
        raise InputError(f"{without_credentials(text)!r:.200} is not a model's page or file.")
    return None


def _hub_like(text: str) -> bool:
    return ":" in text or text.partition("/")[0].lower() in _HUB_HOSTS


def _url_path(text: str) -> str | None:
    """What follows the hub's address, or None if this is no URL."""
    own = without_credentials(hub_endpoint()) + "/"
    if text.startswith("hf://"):
        return text.removeprefix("hf://").strip("/")
    if text.startswith(own):
        text = f"{_HUB_HOSTS[0]}/{text.removeprefix(own)}"
    if "://" not in text and text.partition("/")[0].lower() not in _HUB_HOSTS:
        return None
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        if url.hostname in _HUB_HOSTS:
            return url.path.strip("/")
    except ValueError:
        pass
    raise InputError(
        f"{without_credentials(text)!r:.200} is not on the model hub. Download the file and give "
        "its path, or set HF_ENDPOINT to your mirror."
    )
