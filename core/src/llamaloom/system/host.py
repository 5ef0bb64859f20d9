"""The host's resources: CPU cores and RAM within the container's limits, and the cache folder."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..errors import InputError

_ROOT = Path("/")


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("LLAMALOOM_CACHE") or Path(user_cache, "llamaloom"))


def usable_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def given_threads() -> int:
    """The count in LLAMALOOM_THREADS, or 0."""
    given = os.environ.get("LLAMALOOM_THREADS", "").strip()
    if given and not (given.isdecimal() and len(given) < 6 and int(given)):
        raise InputError(f"LLAMALOOM_THREADS is {given!r:.40}. Set it to a count, or unset it.")
    return int(given or 0)


def default_threads(root: Path = _ROOT) -> int:
    """The default thread count: the physical cores that we may run on, within the CPU quota.

    A second thread on a core shares its vector units, and at every barrier all threads wait for
    one that the quota has suspended. On a shared machine, LLAMALOOM_THREADS gives the count.
    """
    if given := given_threads():
        return given
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in usable_cpus()})
    for folder in _control_groups(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(part.isdigit() for part in quota):
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def available_memory(root: Path = _ROOT) -> int:
    """The bytes of RAM that we can fill without swapping or passing the container's limit."""
    limits: list[int] = [psutil.virtual_memory().available]
    for folder in _control_groups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def free_swap() -> int:
    if sys.platform == "darwin":  # It adds swap files as it needs them.
        return int(psutil.disk_usage("/").free)
    with warnings.catch_warnings():  # Sandboxes hide paging counters, which we do not use.
        warnings.simplefilter("ignore", RuntimeWarning)
        return int(psutil.swap_memory().free)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it, whose limits hold too. Versions 1 and 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
