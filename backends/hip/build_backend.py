"""Hands the build to buildkit, which is further up in a clone and beside this file in an sdist."""

import sys
from pathlib import Path

_kits = (folder / "buildkit" for folder in Path(__file__).resolve().parents)
sys.path.insert(0, str(next(kit for kit in _kits if kit.is_dir())))

from llamaloom_buildkit.backend import *  # noqa: E402, F403
