"""The models in the cache, by the names that they were run by, and what a short name means."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelNotFoundError, did_you_mean
from .model_name import ModelName, hub_name, is_path, split_tag, tagged
from .names import DEFAULT_CONVERSION, listing, projector_type
from .records import read_records
from .request import DEFAULT_REVISION, download_cache, hub_endpoint, own_cache, without_credentials

_MAX_NAME = 4096


@dataclass(frozen=True)
class CachedModel:
    """A model that is ready to load: downloaded GGUF files, or a checkpoint's conversion."""

    names: tuple[ModelName, ...]
    """The shortest is first."""
    files: tuple[Path, ...]
    projector: Path | None
    pins: tuple[str, ...]
    """The pins of the plugins that converted it."""
    commit: str | None
    """That of the checkpoint in the download cache, if it was converted from one."""
    size: int
    modified: float

    @property
    def name(self) -> str:
        return str(self.names[0])

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def converted(self) -> bool:
        return _is_conversion(self.path)


def cached_models() -> list[CachedModel]:
    """Newest first. They are those of today's hub and download cache, and of local checkpoints."""
    names, paths = defaultdict[Path, set[ModelName]](set), defaultdict[Path, list[Path]](list)
    projectors: dict[tuple[ModelName, tuple[str, ...]], Path] = {}
    pins: dict[Path, tuple[str, ...]] = {}
    commits: dict[Path, str] = {}
    for record, source, files in read_records(own_cache()):
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # Another's JSON.
            if source and isinstance(source["state"], str):
                commits[files[0]] = source["state"]
            name = (
                _folder_name(source, files[0]) if source else _requested_name(record.key, files[0])
            )
            if name is None or files[0].suffix != ".gguf":
                continue
            converted = _is_conversion(files[0])
            pins[files[0]] = tuple((source or record.key).get("plugins", ())) if converted else ()
            if "mmproj" in record.key or (name.local and files[0].name.startswith("mmproj-")):
                projectors[name, pins[files[0]]] = files[0]
                continue
            names[files[0]].add(name)
            paths[files[0]] += files
            if name.local and name.quant == DEFAULT_CONVERSION:
                names[files[0]].add(ModelName(name.source, local=True))
            elif converted and not name.tag:
                names[files[0]].add(tagged(name.source, DEFAULT_CONVERSION, name.revision))
    models = []
    for path, known in names.items():
        ordered = tuple(sorted(known, key=lambda one: (len(str(one)), str(one))))
        encoders = (projectors.get((_projector_name(one), pins[path])) for one in ordered)
        own, projector = tuple(dict.fromkeys(paths[path])), next(filter(None, encoders), None)
        with contextlib.suppress(OSError):  # It has just been removed.
            size = sum(file.stat().st_size for file in filter(None, (*own, projector)))
            commit, modified = commits.get(path), path.stat().st_mtime
            models.append(CachedModel(ordered, own, projector, pins[path], commit, size, modified))
    return sorted(models, key=lambda model: (-model.modified, model.name))


def _is_conversion(path: Path) -> bool:
    return path.parent == own_cache() / "models"


def _requested_name(key: Any, path: Path) -> ModelName | None:
    here = without_credentials(hub_endpoint()), str(download_cache()), None
    if (key["endpoint"], key["downloads"], key["local_dir"]) != here or key["quant"] == "files":
        return None
    revision = None if key["revision"] == DEFAULT_REVISION else key["revision"]
    filename = key["filename"]
    if filename and not filename.endswith(".gguf"):  # A pattern, which no name could hold.
        filename = path.name
    return ModelName(key["repo"], key["quant"], filename, revision)


def _folder_name(source: Any, output: Path) -> ModelName | None:
    if not isinstance(source["origin"], str) or not _is_conversion(output):
        return None
    return ModelName(source["origin"], output.stem.split("-")[-2], local=True)


def _projector_name(name: ModelName) -> ModelName:
    quant = projector_type(name.quant) if name.local else name.quant
    return ModelName(name.source, quant, None, name.revision, name.local)


@dataclass(frozen=True)
class Match:
    """The cached models of the one repository or folder that a name means."""

    models: list[CachedModel]
    tag: str
    partial: bool
    """Whether the name is only some words of the repository's."""

    @property
    def tagged(self) -> list[CachedModel]:
        """Those that were run by this very tag, or by none if the name has none."""
        tag = self.tag.lower()
        return [one for one in self.models if any(n.tag.lower() == tag for n in one.names)]

    @property
    def candidates(self) -> list[CachedModel]:
        return self.tagged or ([] if self.tag else self.models)


def match_name(text: str, models: Sequence[CachedModel]) -> Match:
    """Compare a name with those in the cache: whole, then without the owner, then by its words.

    Neither the disk nor the network is looked at.
    """
    stem, tag = split_tag(str(hub_name(text[:_MAX_NAME]) or text[:_MAX_NAME]))
    stems = {name.stem for model in models for name in model.names}
    short = {one: _short(one) for one in stems}
    found = {stem} & stems or {one for one in stems if stem.lower() in (one.lower(), short[one])}
    if partial := not found and bool(stem):
        words = re.compile(rf"(^|[-_]){re.escape(stem.lower())}($|[-_@])")
        found = {one for one in stems if words.search(short[one])}
        found = {one for one in found if one.partition("@")[0] not in found - {one}}
    if len(found) > 1:
        raise _ambiguous(text, found)
    return Match([one for one in models if one.names[0].stem in found], tag, partial)


def find_cached(
    text: str, models: Sequence[CachedModel] | None = None, *, whole: bool = False
) -> CachedModel:
    """The one cached model that a name means. With `whole`, only its owner may be left out."""
    models = cached_models() if models is None else models
    match = match_name(text, models)
    found = ([] if match.partial else match.tagged) if whole else match.candidates
    if not found:
        raise not_cached(text, match.models or models)
    if len(found) > 1:
        raise _ambiguous(text, (model.name for model in found))
    return found[0]


def resolve_name(text: str) -> ModelName | str:
    """What a user's own MODEL argument means: a model by its name, or else a path."""
    return os.path.expanduser(text) if is_path(text) else repository_name(text)


def repository_name(text: str) -> ModelName:
    """What a name that is no path means: a model on the hub, or one in the cache."""
    models = cached_models()
    name = hub_name(text)
    if name is not None:  # The hub ignores case, and the cache must not get a second copy.
        known = [one for model in models for one in model.names]
        alike = (one for one in known if str(one).lower() == str(name).lower())
        return name if name in known else next(alike, name)
    match = match_name(text, models)
    if not match.models:
        raise not_cached(text, models, advice="To download one, give its owner/name.")
    if not match.candidates:  # Another quantization of a model that is known.
        other = match.models[0].names[0]
        return tagged(other.source, match.tag, other.revision, local=other.local)
    choices = {model.names[0] for model in match.candidates}
    if len(choices) > 1 and not match.tagged:
        raise _ambiguous(text, map(str, choices))
    names = [one for model in match.candidates for one in model.names]
    return next((one for one in names if one.tag.lower() == match.tag.lower()), names[0])


def not_cached(text: str, models: Sequence[CachedModel], *, advice: str = "") -> ModelNotFoundError:
    known = [model.name if "/" in text else _short(model.name) for model in models]
    advice = advice or "`llamaloom list` shows the models."
    return ModelNotFoundError(
        f"No model in the cache is named {text!r:.100}.{did_you_mean(text, known)} {advice}"
    )


def _short(name: str) -> str:
    """Without the owner, or the folders above a checkpoint's."""
    source, rest = re.split(r"(?=[@:](?![\\]))|$", name, maxsplit=1)
    return (os.path.basename(source) + rest).lower()


def _ambiguous(text: str, names: Iterable[str]) -> InputError:
    return InputError(f"{text!r:.100} could be any of {listing(sorted(names))}. Name one.")
