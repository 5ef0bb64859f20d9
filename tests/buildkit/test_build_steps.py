"""The steps of a build that need no compiling of ggml. test_install.py has the whole."""

import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import llamaloom
import release
from llamaloom_buildkit import backend, bindings, source, toolchain
from llamaloom_buildkit.support import BuildError

ROOT = Path(__file__).resolve().parents[2]


def requirements(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    metadata = tmp_path / backend.prepare_metadata_for_build_wheel(str(tmp_path)) / "METADATA"
    lines = metadata.read_text().splitlines()
    return {line.partition(": ")[2].strip() for line in lines if line.startswith("Requires-Dist")}


def test_a_clone_points_pip_at_its_siblings(tmp_path, monkeypatch):
    def at(name):
        return f"llamaloom-backend-{name} @ {(ROOT / 'backends' / name).as_uri()}"

    assert requirements(ROOT, tmp_path, monkeypatch) == {
        f"llamaloom-core[mcp,parquet] @ {(ROOT / 'core').as_uri()}",
        at("cpu"),
        at("metal") + " ; sys_platform == 'darwin' and platform_machine == 'arm64'",
        *(f"{at(name)} ; extra == '{name}'" for name in sorted(os.listdir(ROOT / "backends"))),
        "ray[data,serve]>=2.61; extra == 'ray'",
    }


def test_a_distribution_on_its_own_asks_for_its_siblings_by_version(tmp_path, monkeypatch):
    alone = shutil.copytree(ROOT / "samplers", tmp_path / "samplers")
    assert requirements(alone, tmp_path, monkeypatch) == {
        "llamaloom-core==0.1.0",
        "llguidance>=1.9",
    }


def test_no_compiler_is_said_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match=r"no C\+\+ compiler was found.*Install one"):
        toolchain.find_compilers()
    assert toolchain.tool_requires() == ["cmake>=3.21", "ninja>=1.10"]


@pytest.mark.parametrize(
    ("target", "tag"), [("", "15_0"), ("14", "14_0"), ("13.3", "13_0"), ("10.15", "10_15")]
)
def test_a_macos_wheel_names_what_it_was_compiled_for(monkeypatch, target, tag):
    monkeypatch.setattr(toolchain.sys, "platform", "darwin")
    monkeypatch.setattr(toolchain.platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(toolchain.platform, "machine", lambda: "arm64")
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)
    assert toolchain.platform_tag() == f"macosx_{tag}_arm64"


def test_every_distribution_has_and_asks_for_one_version():
    for folder in release.distributions():
        text = (folder / "pyproject.toml").read_text()
        named = re.findall(r'(?m)^version = "(.+)"', text) + re.findall(
            r"loom[-\w]*==([\w.]+)", text
        )
        assert set(named) == {llamaloom.__version__}, folder


def test_a_source_that_is_not_the_pinned_one_is_refused(monkeypatch, tmp_path):
    (tmp_path / "ggml.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv(source.VARIABLE, str(tmp_path / "ggml.tar.gz"))
    with pytest.raises(BuildError, match="its SHA-256 is"):
        source.find_source()
    monkeypatch.setenv(source.VARIABLE, str(tmp_path))
    with pytest.raises(BuildError, match="neither a ggml tree"):
        source.find_source()


def test_any_change_to_a_tree_changes_its_digest(monkeypatch, tmp_path):
    (tmp_path / "include").mkdir()
    monkeypatch.setenv(source.VARIABLE, str(tmp_path))
    digests = []
    for content in ("one", "two", "one"):
        (tmp_path / "include/ggml.h").write_text(content)
        digests.append(source.find_source().digest)
    assert digests[0] == digests[2] != digests[1]


DECLARATIONS = """
enum kind { FIRST = 1 };
struct pair { int left; double right; };
int measure(struct pair *, enum kind);
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("= 1", "= 2"),
        ("int left;", "short gap, left;"),
        ("int measure", "long measure"),
        ("measure", "renamed"),
    ],
)
def test_declarations_compile_only_against_headers_that_agree(tmp_path, old, new):
    (tmp_path / "ggml.h").write_text(DECLARATIONS.replace(old, new))
    for other in ("alloc", "backend", "cpu", "rpc"):
        (tmp_path / f"ggml-{other}.h").touch()
    (tmp_path / "check.c").write_text(bindings.header_check(DECLARATIONS))
    command = [
        toolchain.find_compilers()[1],
        "-fsyntax-only",
        f"-I{tmp_path}",
        tmp_path / "check.c",
    ]
    assert (subprocess.run(command, capture_output=True).returncode == 0) == (old == new)


def test_declarations_take_their_numbers_from_the_headers(tmp_path):
    for name in ("", "-alloc", "-backend", "-cpu", "-rpc"):
        (tmp_path / f"ggml{name}.h").write_text("" if name else "COUNT= 4,")
    assert bindings.fitted("COUNT = ...;", tmp_path) == "COUNT = 4;"
    with pytest.raises(BuildError, match="no number for SIZE"):
        bindings.fitted("SIZE = ...", tmp_path)


@pytest.fixture
def pinned_archive(tmp_path, monkeypatch):
    """Stands in for the pinned sdist: ggml inside another project, which has the licence."""
    (tmp_path / "sdist/vendor/ggml/include").mkdir(parents=True)
    (tmp_path / "sdist/vendor/ggml/include/ggml.h").touch()
    (tmp_path / "sdist/vendor/llama.h").touch()
    (tmp_path / "sdist/vendor/LICENSE").write_text("Terms")
    archive = Path(shutil.make_archive(tmp_path / "sdist", "gztar", tmp_path, "sdist"))
    monkeypatch.setattr(source.pin, "TREE", "vendor/ggml")
    monkeypatch.setattr(source.pin, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(source.VARIABLE, raising=False)
    return archive


def test_the_source_has_its_parents_licence(pinned_archive, tmp_path, monkeypatch):
    for named in pinned_archive, tmp_path / "sdist/vendor/ggml":
        monkeypatch.setenv(source.VARIABLE, str(named))
        assert source.find_source().licence() == "Terms"


def test_builds_side_by_side_download_once_and_keep_ggml_alone(pinned_archive, monkeypatch):
    downloads = []
    monkeypatch.setattr(source, "download_sdist", lambda to: downloads.append(to) or pinned_archive)
    with ThreadPoolExecutor(4) as pool:
        [tree] = {found.tree for found in pool.map(lambda _: source.find_source(), range(4))}
    assert len(downloads) == 1
    assert {path.name for path in tree.rglob("*")} == {"include", "ggml.h", "LICENSE"}


def test_an_sdist_builds_from_the_tree_that_it_carries(pinned_archive, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CARRIED", tmp_path / "sdist/vendor/ggml")
    monkeypatch.setattr(source, "download_sdist", lambda _: pytest.fail("It downloaded ggml."))
    assert source.download_requires() == ()
    assert (source.find_source().tree / "include/ggml.h").is_file()
