"""What the CUDA and Vulkan builds decide before they compile, on invented toolkits."""

import shutil
import subprocess
import sys

import pytest

from llamaloom.errors import PluginError
from llamaloom_buildkit import backend
from llamaloom_buildkit.progress import succeeds_with_progress
from llamaloom_buildkit.support import BuildError, cache_folder
from tests.buildkit.test_build_steps import ROOT, requirements
from tests.cli import llamaloom

DRIVER = """
static int cards[] = {CARDS};
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int * version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int * count) { *count = sizeof cards / sizeof *cards; return 0; }
int cuDeviceGet(int * card, int index) { *card = index; return 0; }
int cuDeviceGetAttribute(int * value, int name, int card) {
    *value = name == 75 ? cards[card] / 10 : name == 76 ? cards[card] % 10 : -1;
    return 0;
}
"""


def program(path, says):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    """Runs a line of Python beside the build's script, under a made-up driver."""
    for name in "LLAMALOOM_CUDA_ARCHITECTURES", "CUDAARCHS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LLAMALOOM_CUDA_TOOLKIT", "wheels")
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'buildkit'}:{ROOT / 'backends/cuda'}")

    def ask(question, *, version=13000, cards="89, 86, 89"):
        command = ["cc", "-shared", "-xc", "-", f"-DVERSION={version}", f"-DCARDS={cards}", "-o"]
        subprocess.run([*command, tmp_path / "libcuda.so.1"], input=DRIVER.encode(), check=True)
        script = f"from toolkit import *; print({question})"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        return done.stdout + done.stderr

    return ask


@pytest.fixture
def system_toolkit(tmp_path, monkeypatch):
    program(tmp_path / "cuda/bin/nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    for name in "include/cublas_v2.h", "lib64/stubs/libcuda.so":
        (tmp_path / "cuda" / name).parent.mkdir(parents=True)
        (tmp_path / "cuda" / name).touch()
    monkeypatch.delenv("LLAMALOOM_CUDA_TOOLKIT", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path / "cuda"


def test_cuda_compiles_for_the_cards_present_with_the_systems_toolkit(cuda, system_toolkit):
    said = cuda("build_requires(), dependencies(), prepare()")
    assert "[] [] " in said
    assert f"'CMAKE_CUDA_COMPILER': '{system_toolkit}/bin/nvcc'" in said
    assert "'CMAKE_CUDA_ARCHITECTURES': '86-real;89-real'}" in said


def test_cuda_compiles_for_a_stated_list(cuda, system_toolkit, monkeypatch):
    monkeypatch.setenv("LLAMALOOM_CUDA_ARCHITECTURES", "8.0, 90-real")
    assert "'80;90-real'" in cuda("prepare()")
    monkeypatch.setenv("LLAMALOOM_CUDA_ARCHITECTURES", "ampere")
    assert "not a list of compute capabilities" in cuda("build_requires()")


def test_without_a_toolkit_nvidias_wheels_serve_if_the_driver_and_cards_allow(cuda):
    assert "nvidia-cuda-nvcc==13." in cuda("build_requires()")
    assert "runs only CUDA 12" in cuda("build_requires()", version=12040)
    assert "older than Turing" in cuda("build_requires()", cards="61")


def test_the_cuda_distribution_asks_for_the_runtime_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMALOOM_CUDA_TOOLKIT", "wheels")
    needed = requirements(ROOT / "backends/cuda", tmp_path, monkeypatch)
    assert f"llamaloom-backend-cpu @ {(ROOT / 'backends/cpu').as_uri()}" in needed
    assert {name.partition(">")[0].partition("<")[0] for name in needed} > {"nvidia-cublas"}


@pytest.mark.parametrize(
    ("built", "card", "serves"),
    [
        ("86-real", 89, True),
        ("86-real", 80, False),
        ("86-real", 90, False),
        ("75-virtual", 120, True),
        ("80", 90, True),
        ("120-real", 121, False),
        ("90a", 100, False),
    ],
)
def test_a_card_that_cuda_was_not_compiled_for_is_refused(monkeypatch, built, card, serves):
    monkeypatch.syspath_prepend(ROOT / "backends/cuda/src")
    from llamaloom_backend_cuda.backend import Driver, check_build

    if serves:
        check_build(Driver(13, [card]), 13, [built])
    with pytest.raises(PluginError, match="runs CUDA 12" if serves else "compute capability"):
        check_build(Driver(13 - serves, [card]), 13, [built])


@pytest.mark.cuda
def test_the_cuda_library_loads_with_no_search_path_and_a_missing_driver_is_said(small_file):
    drivers = ["libcuda.so.1"] if shutil.which("nvidia-smi") else cache_folder().glob("cuda-stub*")
    script = (
        f"import ctypes; ctypes.CDLL({str(next(iter(drivers)))!r});"
        "import json; from llamaloom_backend_cuda.backend import *;"
        "from llamaloom.ggml.devices import load_library;"
        "facts = json.loads((CudaBackend.native / 'build.json').read_text())['facts'];"
        "load_runtime(facts['cuda'], facts['toolkit']); assert load_library(CudaBackend.native)[0]"
    )
    subprocess.run([sys.executable, "-c", script], env={}, check=True)
    listing = llamaloom("plugins").stdout
    done = llamaloom("run", "-m", small_file, "-no-cnv", "-p", "a", "-n", 2, "-ngl", 99)
    assert done.returncode == 0
    if shutil.which("nvidia-smi"):
        assert "CUDA0" in listing and "on CUDA0" in done.stderr
    else:
        assert "cannot run" in listing and "no NVIDIA driver" in listing
        assert "no NVIDIA driver" in done.stderr and "using CPU" in done.stderr


@pytest.mark.parametrize(
    ("release", "absent", "message"),
    [
        (239, "", "too old.*239.*272"),
        (0, "", "no Vulkan headers"),
        (341, "spirv", "SPIR-V headers"),
    ],
)
def test_vulkan_says_what_is_wrong_before_compiling(
    tmp_path, monkeypatch, release, absent, message
):
    program(tmp_path / "bin/glslc", "")
    for name in {"vulkan", "spirv"} - {absent}:
        (tmp_path / "include" / name).mkdir(parents=True)
    if release:
        header = f"#define VK_HEADER_VERSION {release}\n"
        (tmp_path / "include/vulkan/vulkan_core.h").write_text(header)
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    monkeypatch.chdir(ROOT / "backends/vulkan")
    with pytest.raises(BuildError, match=message + ".*VULKAN_SDK"):
        backend.get_requires_for_build_wheel()


@pytest.mark.skipif(sys.platform == "darwin", reason="it builds here")
def test_metal_is_refused_elsewhere(monkeypatch):
    monkeypatch.chdir(ROOT / "backends/metal")
    with pytest.raises(BuildError, match="is for darwin"):
        backend.get_requires_for_build_wheel()


def test_a_long_build_reports_its_steps(monkeypatch, capsys):
    monkeypatch.setattr("llamaloom_buildkit.progress._SECONDS_BETWEEN", 0)
    assert not succeeds_with_progress(["sh", "-c", "echo '[3/142] Building'; exit 1"], "cuda")
    assert "cuda: step 3 of 142" in capsys.readouterr().out
