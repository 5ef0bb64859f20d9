"""Every documented way to install, from a clone of HEAD, each into a new environment."""

import os
import platform
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from llamaloom_buildkit.source import find_source
from tests.server import serving

pytestmark = pytest.mark.install

ROOT = Path(__file__).resolve().parents[2]


def call(*command, cwd=None, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-4000:]
    return done.stdout.decode()


@pytest.fixture
def clone(tmp_path):
    call("git", "clone", "--quiet", ROOT, tmp_path / "a clone")
    return tmp_path / "a clone"


@pytest.fixture
def scripts(tmp_path):
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    return tmp_path / "env" / "bin"


@pytest.fixture
def answers(scripts, clone, smollm_f16):
    """Checks the installation, once the clone is gone."""

    def check(*emulator):
        shutil.rmtree(clone, ignore_errors=True)
        call(scripts / "pip", "check")
        command = [*emulator, scripts / "python", scripts / "llamaloom"]
        flags = ["-no-cnv", "-p", "The capital of France is", "-n", 1, "--temp", 0]
        assert call(*command, "run", "-m", smollm_f16, *flags) == " Paris\n"
        if not emulator:
            with serving("-m", smollm_f16, command=command) as server:
                assert server.get("/").is_success and server.get("/page/app.js").is_success
                assert server.get("/page/vendor/katex/dist/katex.mjs").is_success
        return call(*command, "plugins")

    return check


@pytest.mark.parametrize("what", [["."], [".[cpu]"], ["./core", "./backends/cpu"]], ids=" ".join)
@pytest.mark.parametrize("installer", ["pip", "newest pip", "uv"])
def test_a_clone_installs(clone, scripts, answers, installer, what):
    if installer == "newest pip":
        call(scripts / "pip", "install", "--upgrade", "pip")
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", scripts / "python"]
    call(*(uv if installer == "uv" else [scripts / "pip", "install"]), *what, cwd=clone)
    assert not call("git", "status", "--porcelain", "--ignored", ":!*__pycache__*", cwd=clone)
    answers()


def test_a_git_url_installs(clone, scripts, answers):
    call(scripts / "pip", "install", f"git+{clone.as_uri()}")
    answers()


def test_wheels_install_with_no_clone_and_carry_the_notices(clone, scripts, answers, tmp_path):
    call(scripts / "pip", "wheel", ".", "--wheel-dir", tmp_path / "dist", cwd=clone)
    shutil.rmtree(clone)
    call(scripts / "pip", "install", "--no-index", "--find-links", tmp_path / "dist", "llamaloom")
    answers()
    for name, package in {"core": "llamaloom/ggml", "backend_cpu": "llamaloom_backend_cpu"}.items():
        [wheel] = (tmp_path / "dist").glob(f"llamaloom_{name}-*-py3-none-*.whl")
        assert b"The ggml authors" in zipfile.ZipFile(wheel).read(f"{package}/native/LICENSE.ggml")


def test_a_compiler_is_all_that_the_system_needs(clone, scripts, answers, tmp_path):
    """With an empty cache too, so this is also the download of ggml, by the newest pip."""
    call(scripts / "pip", "install", "--upgrade", "pip")
    (tmp_path / "bin").mkdir()
    for tool in ("cc", "c++", "as", "ld", "ar", "ranlib", "uname"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    env = os.environ | {"PATH": str(tmp_path / "bin"), "LLAMALOOM_CACHE": str(tmp_path / "cache")}
    call(scripts / "pip", "install", ".", cwd=clone, env=env)
    answers()


def test_without_a_compiler_pip_says_so(clone, scripts):
    command = [scripts / "pip", "install", "."]
    env = os.environ | {"PATH": str(scripts)}
    done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "no C++ compiler was found" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    call("git", "clone", "--quiet", ROOT, folder / "clone")
    call(sys.executable, "buildkit/release.py", folder / "dist", cwd=folder / "clone")
    shutil.rmtree(folder / "clone")
    return folder / "dist"


def test_a_releases_sdists_install(release, scripts, answers):
    assert len(list(release.glob("*.tar.gz"))) == 10
    gpu = re.compile("cuda|hip|metal|opencl|sycl|vulkan")
    sdists = [path for path in release.glob("*.tar.gz") if not gpu.search(path.name)]
    call(scripts / "pip", "install", "--no-cache-dir", *sdists)
    assert "llamaloom-backend-rpc" in answers()


def test_a_releases_wheels_need_no_compiler_and_fit_any_cpu(release, scripts, answers):
    wheels = list(release.glob("*.whl"))
    assert all(re.search(r"-py3-none-(any|manylinux|macosx)", path.name) for path in wheels)
    env = os.environ | {"PATH": str(scripts)}
    call(scripts / "pip", "install", "--only-binary", ":all:", *wheels, env=env)
    answers()
    if platform.machine() != "x86_64":
        return
    listed = (find_source().tree / "src" / "CMakeLists.txt").read_text()
    x86 = listed.partition("if (GGML_CPU_ALL_VARIANTS)")[2].partition('"ARM"')[0]
    built = list(scripts.parent.rglob("libggml-cpu-*.so"))
    assert len(built) == x86.count("ggml_add_cpu_backend_variant(")
    assert len(list(scripts.parent.rglob("libllamaloom-kernels-*.so"))) == 5
    assert len(list(scripts.parent.rglob("*ggml-base*"))) == 1
    for cpu in ("Nehalem", "IvyBridge", "Haswell") if shutil.which("qemu-x86_64") else ():
        listing = answers("qemu-x86_64", "-cpu", cpu)
        assert f"libggml-cpu-{'sse42' if cpu == 'Nehalem' else cpu.lower()}.so" in listing
        assert ("avx2 products" in listing) == (cpu == "Haswell")
