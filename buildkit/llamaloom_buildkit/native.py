"""Compiles a distribution's share of ggml into the `native` folder that its wheel ships."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from .recipe import Recipe
from .source import Source, find_source
from .support import cache_folder, write_if_changed
from .toolchain import CMake, find_compilers, platform_tag
from .variants import build_variants

_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    # An OpenMP runtime would be shared with torch and numpy, and their settings with it.
    "GGML_OPENMP": "OFF",
    "GGML_ALL_WARNINGS": "OFF",
    # Every backend is off until a recipe turns it on.
    "GGML_CPU": "OFF",
    "GGML_BLAS": "OFF",
    "GGML_METAL": "OFF",
}
_FLAG_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")


def build_native(recipe: Recipe, root: Path, output: Path) -> None:
    compilers = find_compilers()
    source = find_source()
    toolkit = recipe.prepare(root)
    options = {**recipe.options, **toolkit.options}
    folder = _build_folder(recipe.package, options, source, compilers)
    cmake = CMake(folder / "project", folder / "objects", recipe.package if recipe.slow else "")
    output.mkdir(parents=True)
    with FileLock(folder.with_suffix(".lock")):
        # The project is copied because the checkout may be a temporary one, as for a git URL.
        wrapper = Path(__file__).with_name("CMakeLists.txt")
        write_if_changed(cmake.project / wrapper.name, wrapper.read_bytes())
        if recipe.sources:
            _mirror(root / recipe.sources, cmake.project / "own")
        checks = []
        if recipe.declarations:
            checks = _bind(root / recipe.declarations, source, cmake, output)
        cmake.configure({**_OPTIONS, **options, "GGML_SOURCE": source.tree.as_posix()})

        needs = build_variants(cmake) if recipe.cpu_variants else {}
        if recipe.targets:
            cmake.build([*checks, *recipe.targets])
        libraries = {}
        for target in (*recipe.targets, *needs):
            library = cmake.library(target)
            shutil.copy(library, output)
            libraries[target] = {"file": library.name, "needs": needs.get(target, [])}

    manifest = {"version": 1, "ggml": source.digest, "libraries": libraries, "facts": toolkit.facts}
    (output / "build.json").write_text(json.dumps(manifest, indent=1))
    (output / "LICENSE.ggml").write_text(_notices(recipe, source), encoding="utf-8")


def _build_folder(
    package: str, options: Mapping[str, str], source: Source, compilers: list[str]
) -> Path:
    """One folder for each combination of things that CMake cannot change in place."""
    flags = [os.environ.get(variable) for variable in _FLAG_VARIABLES]
    key = repr((source, _OPTIONS, options, compilers, flags, platform_tag()))
    name = package.replace("/", "-")
    return cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def _mirror(folder: Path, copy: Path) -> None:
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    for name, content in files.items():
        write_if_changed(copy / name, content)
    for path in copy.iterdir():
        if path.name not in files:
            path.unlink()


def _bind(path: Path, source: Source, cmake: CMake, output: Path) -> list[str]:
    from . import bindings  # Only core's build has cffi.

    declarations = bindings.fitted(path.read_text(encoding="utf-8"), source.tree / "include")
    bindings.write_module(declarations, output / "bindings.py")
    write_if_changed(cmake.project / "declarations.c", bindings.header_check(declarations).encode())
    return ["declarations"]


def _notices(recipe: Recipe, source: Source) -> str:
    notices = [source.licence()]
    for name in recipe.notices:
        opening = (source.tree / name).read_text(encoding="utf-8").partition("\n\n")[0]
        notices.append(f"{name}:\n\n{opening}\n")
    return "\n\n".join(notices)
