"""The kernel tests run on the installed library and, with `-m emulated`, on builds of their own."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.backend_cpu.driver import Driver, NamedNodes

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "backends" / "cpu" / "kernels"
AVX2 = ["c++", "-mavx2", "-mfma", "-mf16c"]
SIMDE = [*AVX2, "-Wno-psabi", "-include", HERE / "emulated.h"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BUILDS = {
    "sanitized": ([*AVX2, "-DLOOM_AVX2", *SANITIZERS], []),
    "avxvnni": ([*SIMDE, "-DLOOM_AVXVNNI"], []),
    "avx512": ([*SIMDE, "-DLOOM_AVX512"], []),
    "avx512vnni": ([*SIMDE, "-DLOOM_AVX512VNNI"], []),
    "amx": ([*SIMDE, "-include", HERE / "emulated_amx.h", "-DLOOM_AMX"], []),
    "neon": (
        ["aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-DLOOM_NEON"],
        ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"],
    ),
}


@pytest.fixture(scope="session")
def library(library_path):
    """For sizes and forms, which are the same for every instruction set."""
    return NamedNodes(library_path)


@pytest.fixture(
    scope="session",
    params=["installed", *(pytest.param(name, marks=pytest.mark.emulated) for name in BUILDS)],
)
def build(request, library, library_path, ggml_headers, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    compiler, emulator = BUILDS.get(request.param, (["c++"], []))
    if request.param in BUILDS and platform.machine() != "x86_64":
        pytest.skip("the emulated builds are made on x86-64")
    for program in compiler[:1] + emulator[:1]:
        assert shutil.which(program), f"{program} is missing: see CONTRIBUTING.md"

    def compile_(*arguments):
        flags = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-I", ggml_headers]
        flags += ["-I", ggml_headers.with_name("src")]
        subprocess.run([*compiler, *flags, *arguments], cwd=folder, check=True)

    compile_(HERE / "driver.cpp", "-pthread", "-ldl", "-o", "driver")
    if request.param in BUILDS:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda source: compile_("-c", source), KERNELS.glob("*.cpp")))
        compile_("-shared", *folder.glob("*.o"), "-o", library_path := folder / "kernels.so")
    panel = 32 if request.param.startswith(("avx512", "amx")) else 16
    panel = panel if request.param in BUILDS else library.constant("panel")
    return [*emulator, folder / "driver", library_path], panel


@pytest.fixture
def g(build):
    with closing(Driver(*build)) as driver:
        yield driver
