"""Finds Vulkan's headers and shader compiler, and says before compiling if they will not do."""

import os
import re
import shutil
from pathlib import Path

from llamaloom_buildkit.recipe import Toolkit
from llamaloom_buildkit.support import BuildError

# The first with VK_EXT_layer_settings, which ggml uses unconditionally.
_OLDEST_HEADERS = 272
_HOW = (
    "Install LunarG's Vulkan SDK, or a recent system's libvulkan-dev, spirv-headers and glslc. "
    "Where those are too old, as in Debian 12, keep libvulkan-dev and run: micromamba create -p "
    "DIR -c conda-forge libvulkan-headers spirv-headers shaderc=2026.2 glslang=16.3. "
    "Then set VULKAN_SDK to the SDK's folder or to DIR."
)


def build_requires() -> list[str]:
    prepare()  # Only for its errors, which are best met before anything else is compiled.
    return []


def prepare() -> Toolkit:
    prefix = _prefix()
    glslc = shutil.which("glslc", path=prefix / "bin") or shutil.which("glslc")
    if glslc is None:
        raise BuildError(f"the shader compiler glslc is not in {prefix / 'bin'} or on PATH. {_HOW}")
    if not any((prefix / "include" / name).is_dir() for name in ("spirv", "spirv-headers")):
        raise BuildError(f"the SPIR-V headers are not in {prefix / 'include'}. {_HOW}")
    return Toolkit(
        options={
            "Vulkan_INCLUDE_DIR": (prefix / "include").as_posix(),
            "Vulkan_GLSLC_EXECUTABLE": Path(glslc).as_posix(),
            "SPIRV-Headers_ROOT": prefix.as_posix(),
        }
    )


def _prefix() -> Path:
    """The first folder whose Vulkan headers are new enough."""
    named = os.environ.get("VULKAN_SDK")
    usual = [os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr", "/opt/homebrew"]
    prefixes = [Path(folder) for folder in ([named] if named else usual) if folder]
    found = {prefix: version for prefix in prefixes if (version := _header_version(prefix))}
    for prefix, version in found.items():
        if version >= _OLDEST_HEADERS:
            return prefix.resolve()
    if not found:
        where = ", ".join(str(prefix / "include") for prefix in prefixes)
        raise BuildError(f"no Vulkan headers were found in {where}. {_HOW}")
    prefix, version = next(iter(found.items()))
    raise BuildError(
        f"the Vulkan headers in {prefix / 'include'} are too old: they are release {version}, and "
        f"ggml needs {_OLDEST_HEADERS} (Vulkan 1.3.{_OLDEST_HEADERS}) or later. {_HOW}"
    )


def _header_version(prefix: Path) -> int:
    header = prefix / "include" / "vulkan" / "vulkan_core.h"
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    found = re.search(r"#define VK_HEADER_VERSION (\d+)", text)
    return int(found[1]) if found else 0
