"""What the builds of the GPU backends decide before they compile, on invented toolkits."""

import runpy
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
    for name in "include/cublas_v2.h", "include/nvml.h", "lib64/stubs/libcuda.so":
        (tmp_path / "cuda" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cuda" / name).touch()
    monkeypatch.delenv("LLAMALOOM_CUDA_TOOLKIT", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path / "cuda"


def test_cuda_compiles_for_the_cards_present_with_the_systems_toolkit(cuda, system_toolkit):
    said = cuda("build_requires(), dependencies(), prepare()")
    assert "[] [] " in said
    assert f"'CMAKE_CUDA_COMPILER': '{system_toolkit}/bin/nvcc'" in said
    assert "'CMAKE_CUDA_ARCHITECTURES': '86-real;89-real'}" in said


def test_a_toolkit_without_nvmls_header_gets_it_from_a_wheel(cuda, system_toolkit):
    (system_toolkit / "include/nvml.h").unlink()
    assert cuda("build_requires()").startswith("['nvidia-nvml-dev==13.")


def test_cuda_compiles_for_a_stated_list(cuda, system_toolkit, monkeypatch):
    monkeypatch.setenv("LLAMALOOM_CUDA_ARCHITECTURES", "8.0, 90-real")
    assert "'80;90-real'" in cuda("prepare()")
    monkeypatch.setenv("LLAMALOOM_CUDA_ARCHITECTURES", "ampere")
    assert "not a list of compute capabilities" in cuda("build_requires()")


def test_without_a_toolkit_nvidias_wheels_serve_if_the_driver_and_cards_allow(cuda):
    assert "nvidia-cuda-nvcc==13." in cuda("build_requires()")
    assert "nvidia-nvml-dev==13." in cuda("build_requires()")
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


def prepare(name):
    return runpy.run_path(str(ROOT / "backends" / name / "toolkit.py"))["prepare"]()


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    version = "#define HIP_VERSION_MAJOR 6\n#define HIP_VERSION_MINOR 4\n"
    write(tmp_path / "include/hip/hip_version.h", version)
    write(tmp_path / "include/hipblas/hipblas.h")
    write(tmp_path / "include/rocblas/rocblas.h")
    program(tmp_path / "bin/hipconfig", tmp_path / "llvm/bin")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("LLAMALOOM_HIP_ARCHITECTURES", "gfx1030, GFX90a")
    monkeypatch.delenv("HIPCXX", raising=False)
    return tmp_path


def test_hip_compiles_for_a_stated_list_with_rocms_clang(rocm, monkeypatch):
    options = prepare("hip").options
    assert options["GPU_TARGETS"] == "gfx1030;gfx90a"
    assert options["CMAKE_HIP_COMPILER"] == str(rocm / "llvm/bin/clang++")
    monkeypatch.setenv("LLAMALOOM_HIP_ARCHITECTURES", "rdna3")
    with pytest.raises(BuildError, match="not a list such as"):
        prepare("hip")


def test_hip_says_what_is_wrong_with_rocm_before_compiling(rocm):
    header = rocm / "include/hip/hip_version.h"
    header.write_text(header.read_text().replace("MINOR 4", "MINOR 2"))
    with pytest.raises(BuildError, match=r"is release 6\.2"):
        prepare("hip")
    (rocm / "include/hipblas/hipblas.h").unlink()
    with pytest.raises(BuildError, match="has no hipblas/hipblas"):
        prepare("hip")
    header.unlink()
    with pytest.raises(BuildError, match="ROCm was not found"):
        prepare("hip")


def test_a_card_that_hip_was_not_compiled_for_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "backends/hip/src")
    from llamaloom_backend_hip.backend import check_build, read_cards

    for name in "HSA_OVERRIDE_GFX_VERSION", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    for node, version in enumerate([0, 90010, 110003]):
        write(tmp_path / str(node) / "properties", f"simd_count 4\ngfx_target_version {version}\n")
    cards = read_cards(tmp_path)
    assert cards == ["gfx90a", "gfx1103"]
    with pytest.raises(PluginError, match="a card here is gfx1103"):
        check_build(cards, ["gfx90a"])
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    check_build(cards, ["gfx90a"])
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert read_cards(tmp_path) == ["gfx1100"] * 2


def test_sycl_needs_intels_compiler_and_onemkl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("MKLROOT", str(tmp_path / "mkl"))
    monkeypatch.delenv("DNNLROOT", raising=False)
    with pytest.raises(BuildError, match="icpx is not on PATH"):
        prepare("sycl")
    program(tmp_path / "bin/icpx", "")
    with pytest.raises(BuildError, match="Set MKLROOT"):
        prepare("sycl")
    write(tmp_path / "mkl/include/oneapi/mkl.hpp")
    options = prepare("sycl").options
    assert options["CMAKE_CXX_COMPILER"] == str(tmp_path / "bin/icpx")
    assert options["GGML_SYCL_DNN"] == "OFF"


def test_sycl_is_not_loaded_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "backends/sycl/src")
    from llamaloom_backend_sycl import check_for_gpu

    with pytest.raises(PluginError, match="oneAPI is no longer in"):
        check_for_gpu(tmp_path)
    program(tmp_path / "bin/sycl-ls", "[opencl:cpu][opencl:0] Intel(R) OpenCL")
    with pytest.raises(PluginError, match="finds no GPU"):
        check_for_gpu(tmp_path)
    program(tmp_path / "bin/sycl-ls", "[level_zero:gpu][level_zero:0] Intel(R) Arc(TM) A770")
    check_for_gpu(tmp_path)


@pytest.mark.parametrize(("cpu", "adreno"), [("x86_64", "OFF"), ("aarch64", "ON"), ("ARM64", "ON")])
def test_opencl_has_adrenos_kernels_only_on_arm(tmp_path, monkeypatch, cpu, adreno):
    monkeypatch.setattr("platform.machine", lambda: cpu)
    monkeypatch.delenv("LLAMALOOM_OPENCL_GPU", raising=False)
    monkeypatch.setenv("OPENCL_ROOT", str(tmp_path))
    with pytest.raises(BuildError, match="no OpenCL headers"):
        prepare("opencl")
    write(tmp_path / "include/CL/cl.h")
    assert prepare("opencl").options["GGML_OPENCL_USE_ADRENO_KERNELS"] == adreno
    monkeypatch.setenv("LLAMALOOM_OPENCL_GPU", "mali")
    with pytest.raises(BuildError, match="neither adreno nor intel"):
        prepare("opencl")


@pytest.mark.skipif(sys.platform == "darwin", reason="it builds here")
def test_metal_is_refused_elsewhere(monkeypatch):
    monkeypatch.chdir(ROOT / "backends/metal")
    with pytest.raises(BuildError, match="is for darwin"):
        backend.get_requires_for_build_wheel()


def test_a_long_build_reports_its_steps(monkeypatch, capsys):
    monkeypatch.setattr("llamaloom_buildkit.progress._SECONDS_BETWEEN", 0)
    assert not succeeds_with_progress(["sh", "-c", "echo '[3/142] Building'; exit 1"], "cuda")
    assert "cuda: step 3 of 142" in capsys.readouterr().out
