"""Remove models from the cache: their conversions and their downloads, and never your own files."""

import argparse
import os
import sys

from ..errors import InputError
from ..hub.cache import CacheEntry, list_cache, remove_entry
from ..hub.catalog import CachedModel, cached_models, match_name, not_cached
from ..hub.local import split_folder
from ..hub.model_name import hub_name, is_path
from ..hub.removal import remove_model
from ..hub.request import download_cache
from . import prompts, reports, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="+", metavar="MODEL", help="a name that `llamaloom list` shows")
    add("-y", "--yes", action="store_true", help="do not ask; a part of a name is then refused")


def execute(arguments: argparse.Namespace) -> int:
    models, sure = cached_models(), True
    chosen: list[CachedModel | CacheEntry] = []
    for text in arguments.names:
        found, exact = _meant(text, models, may_ask=not arguments.yes)
        chosen += [one for one in found if one not in chosen]
        sure &= exact
    if not (arguments.yes or (sure and len(chosen) == 1) or _agrees(chosen)):
        print("Nothing was removed.")
        return 1
    for one in chosen:
        size = remove_model(one) if isinstance(one, CachedModel) else remove_entry(one)
        print(f"Removed {reports.printable(_label(one))}, {reports.megabytes(size)}.")
    sources = {one.names[0].source for one in chosen if isinstance(one, CachedModel)}
    for rest in _left_over(sources, cached_models()):
        left = reports.megabytes(rest.size)
        say(f"{left} of other files are left, which `llamaloom rm {rest.name}` removes too")
    return 0


def _meant(
    text: str, models: list[CachedModel], *, may_ask: bool
) -> tuple[list[CachedModel] | list[CacheEntry], bool]:
    """What a name could remove, and whether that is exactly what was named."""
    if is_path(text):
        folder, quant = split_folder(text)
        if folder is None and os.path.isfile(text):
            raise InputError(
                f"{text} is a file, and `rm` takes a name that `llamaloom list` shows."
            )
        # A checkpoint's conversions outlive its folder.
        path = str(folder.resolve()) if folder else os.path.realpath(os.path.expanduser(text))
        text = f"{path}:{quant}" if folder and quant else path
    match = match_name(text, models)
    if match.partial and match.candidates and not may_ask:
        whole = match.candidates[0].name
        raise InputError(f"{text!r} is only a part of {whole!r}. With --yes, give the whole name.")
    if match.candidates:
        return match.candidates, bool(match.tagged) and not match.partial
    if rest := _left_over({str(hub_name(text))}, models):
        return rest, False
    raise not_cached(text, match.models or models)


def _left_over(repos: set[str], models: list[CachedModel]) -> list[CacheEntry]:
    """The downloads of those of these repositories that have no model in the cache."""
    unused = repos - {model.names[0].source for model in models}
    downloads = (one for one in list_cache() if one.path.parent == download_cache())
    return [one for one in downloads if one.name in unused]


def _label(one: CachedModel | CacheEntry) -> str:
    return one.name if isinstance(one, CachedModel) else f"all that is downloaded of {one.name}"


def _agrees(chosen: list[CachedModel | CacheEntry]) -> bool:
    labels = [reports.printable(_label(one)) for one in chosen]
    if not prompts.at_terminal():
        raise InputError(
            f"This would remove {', '.join(labels)}. Name one model in full, or agree with --yes."
        )
    question = "Remove it?" if len(chosen) == 1 else f"Remove these {len(chosen)}?"
    print(*labels, f"{question} [y/N] ", sep="\n", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
