"""Checks that the plugins which a user pins are the ones installed."""

from collections.abc import Iterable

from importlib_metadata import EntryPoint
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import InputError, PluginError, did_you_mean


def pinned_distributions(pins: Iterable[str], entry_points: Iterable[EntryPoint]) -> dict[str, str]:
    """The installed version of each distribution that `pins` names."""
    installed = {canonicalize_name(one.dist.name): one.dist for one in entry_points if one.dist}
    chosen = {}
    for pin in pins:
        try:
            wanted = Requirement(pin)
        except InvalidRequirement:
            wanted = None
        if wanted is None or wanted.url:
            raise InputError(
                f"plugins has {pin!r:.80}. Write it like acme-steps or acme-steps>=1.2."
            )
        if wanted.marker and not wanted.marker.evaluate():
            continue
        if (found := installed.get(canonicalize_name(wanted.name))) is None:
            hint = did_you_mean(wanted.name, installed)
            raise PluginError(f"plugins pins {wanted.name}, which is no installed plugin.{hint}")
        if not wanted.specifier.contains(found.version, prereleases=True):
            raise PluginError(
                f"plugins pins {pin}, and {found.version} is installed. Install a version that "
                "fits, or change the pin."
            )
        chosen[found.name] = found.version
    return chosen
