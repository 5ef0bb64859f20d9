"""Finds the chat page's JavaScript libraries: downloaded from npm, or carried by our sdist."""

import hashlib
import http.client
import io
import os
import ssl
import tarfile
import tempfile
import urllib.request
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from . import pin
from .support import BuildError, cache_folder

VARIABLE = "LLAMALOOM_NPM_TARBALLS"
CARRIED = Path(__file__).resolve().parent.with_name("page-libraries")
"""Where core's sdist has them. A clone has nothing there."""


def pinned_libraries() -> Path:
    """A folder that has a subfolder for each library."""
    if CARRIED.is_dir():
        return CARRIED
    digest = hashlib.sha256(repr(pin.PAGE_LIBRARIES).encode()).hexdigest()
    folder = cache_folder() / f"page-libraries-{digest[:16]}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
                for name, package in pin.PAGE_LIBRARIES.items():
                    _unpack(package, Path(staging, "all", name))
                Path(staging, "all").rename(folder)
    return folder


def _unpack(package: pin.NpmPackage, folder: Path) -> None:
    tarball = _tarball(package)
    if (found := hashlib.sha256(tarball).hexdigest()) != package.sha256:
        raise BuildError(
            f"the tarball of {package.name} {package.version} has the SHA-256 {found}, not "
            f"{package.sha256}. Download it again, or from another registry."
        )
    with tarfile.open(fileobj=io.BytesIO(tarball)) as tar:
        for member in tar:
            inner = member.name.partition("/")[2]
            wanted = any(fnmatchcase(inner, pattern) for pattern in ("LICENSE", *package.files))
            if wanted and (content := tar.extractfile(member)):
                (folder / inner).parent.mkdir(parents=True, exist_ok=True)
                (folder / inner).write_bytes(content.read())


def _tarball(package: pin.NpmPackage) -> bytes:
    name, version = package.name, package.version
    try:
        if offline := os.environ.get(VARIABLE):
            packed = f"{name.lstrip('@').replace('/', '-')}-{version}.tgz"  # As `npm pack` has it.
            return Path(offline, packed).read_bytes()
        registry = os.environ.get("NPM_CONFIG_REGISTRY") or "https://registry.npmjs.org"
        return _download(f"{registry.rstrip('/')}/{name}/-/{name.split('/')[-1]}-{version}.tgz")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BuildError(
            f"{name} {version}, which the chat page needs, could not be fetched: {error}. Check "
            f"the network, set NPM_CONFIG_REGISTRY to a mirror of npm, or set {VARIABLE} to a "
            f"folder that has the file from `npm pack {name}@{version}`."
        ) from None


def _download(url: str) -> bytes:
    import certifi  # Only core's build requires it.

    # Beside the system's authorities, of which python.org's Python for macOS sees none.
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    with urllib.request.urlopen(url, timeout=120, context=context) as response:
        return bytes(response.read())
