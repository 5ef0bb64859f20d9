"""How the chat page's libraries get into each kind of build. The tarball is made up."""

import hashlib
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from llamaloom_buildkit import backend, hook, page_libraries, pin
from llamaloom_buildkit.support import BuildError

CORE = Path(__file__).resolve().parents[2] / "core"
VENDOR = "llamaloom/server/page/vendor"


@pytest.fixture
def tarball(tmp_path, monkeypatch):
    """In a registry that is a folder."""
    path = tmp_path / "registry" / "@some" / "lib" / "-" / "lib-1.0.tgz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as tar:
        for name in "LICENSE", "dist/a.mjs", "dist/a.map":
            tar.addfile(tarfile.TarInfo(f"package/{name}"), io.BytesIO())
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    package = pin.NpmPackage("@some/lib", "1.0", digest, ("dist/*.mjs",))
    monkeypatch.setattr(pin, "PAGE_LIBRARIES", {"lib": package})
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", (tmp_path / "registry").as_uri())
    monkeypatch.delenv(page_libraries.VARIABLE, raising=False)
    return path


def test_every_kind_of_build_has_them_with_their_licences(tarball, tmp_path, monkeypatch):
    (core := tmp_path / "core").mkdir()
    for name in "pyproject.toml", "build_backend.py":
        shutil.copy(CORE / name, core)
    (tmp_path / "buildkit").mkdir()
    for package in "llamaloom/ggml", "llamaloom_steps":
        (core / "src" / package).mkdir(parents=True)
        (core / "src" / package / "__init__.py").touch()
    monkeypatch.chdir(core)
    monkeypatch.syspath_prepend(tmp_path / "buildkit")  # To undo what build_backend.py adds.
    monkeypatch.setattr(hook, "build_native", lambda recipe, root, built: built.mkdir())
    monkeypatch.setattr(hook, "pinned_tree", lambda: tmp_path / "buildkit")

    def kept(names):
        return sorted(name for name in names if "/lib/" in name)

    def under(folder):
        return [f"{folder}/lib/LICENSE", f"{folder}/lib/dist/a.mjs"]

    backend.build_editable(str(tmp_path))
    assert all(Path(name).is_file() for name in under(f"src/{VENDOR}"))
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as sdist:
        carried = "llamaloom_core-0.1.0/buildkit/page-libraries"
        assert kept(sdist.getnames()) == under(carried)
        sdist.extractall(tmp_path, filter="data")
    tarball.unlink()
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(page_libraries, "CARRIED", tmp_path / carried)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        assert kept(wheel.namelist()) == under(VENDOR)


def test_another_or_an_absent_tarball_is_refused_and_a_copy_serves(tarball, tmp_path, monkeypatch):
    shutil.copy(tarball, tmp_path / "some-lib-1.0.tgz")
    tarball.write_bytes(b"other")
    with pytest.raises(BuildError, match=r"@some/lib 1\.0 has the SHA-256"):
        page_libraries.pinned_libraries()
    tarball.unlink()
    with pytest.raises(BuildError, match=r"could not be fetched.*npm pack @some/lib@1\.0"):
        page_libraries.pinned_libraries()
    monkeypatch.setenv(page_libraries.VARIABLE, str(tmp_path))
    assert (page_libraries.pinned_libraries() / "lib" / "dist" / "a.mjs").is_file()
