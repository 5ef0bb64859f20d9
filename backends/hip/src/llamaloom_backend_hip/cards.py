"""Asks Linux's amdgpu driver which cards it has. The build runs this file too."""

import os
import re
from pathlib import Path

TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def read_cards(topology: Path = TOPOLOGY) -> list[str]:
    """Each card's architecture, such as gfx1100, as ROCm will take it."""
    versions = []
    for node in sorted(topology.glob("*/properties")):
        try:
            found = re.search(r"gfx_target_version (\d+)", node.read_text(encoding="ascii"))
        except OSError:  # A container may not read the nodes of cards that it was not given.
            continue
        if found and (number := int(found[1])):  # A CPU's is 0.
            versions.append((number // 10000, number // 100 % 100, number % 100))
    # Owners of cards that ROCm does not list use this to pass them off as ones that it does.
    if stated := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.getenv("HSA_OVERRIDE_GFX_VERSION", "")):
        versions = [(int(stated[1]), int(stated[2]), int(stated[3]))] * len(versions)
    return [f"gfx{major}{minor:x}{stepping:x}" for major, minor, stepping in versions]
