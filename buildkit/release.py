"""Builds what a release holds: every sdist, and this platform's wheels for any CPU and Python 3."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_WHEELS = [".", "core", "architectures", "tokenizers", "samplers", "backends/cpu", "backends/rpc"]
if sys.platform == "darwin" and platform.machine() == "arm64":
    _WHEELS.append("backends/metal")
# Core's wheel has it, and loads it first. A second copy would be a second ggml.
_FROM_CORE = "libllamaloom-ggml-base.so"


def distributions() -> list[Path]:
    files = [*_ROOT.glob("*/pyproject.toml"), *_ROOT.glob("backends/*/pyproject.toml")]
    return [_ROOT, *sorted(file.parent for file in files)]


def _run(module: str, *arguments: object) -> None:
    environment = os.environ | {"LLAMALOOM_CPU_VARIANTS": "all"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    if subprocess.run(command, env=environment, check=False).returncode != 0:
        raise SystemExit(f"{' '.join(command[2:])} failed; its reason is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", default=_ROOT / "dist")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as staging:
        for folder in distributions():
            # With no flag, `build` makes the wheel from the sdist, which proves the sdist whole.
            flags = [] if folder.relative_to(_ROOT).as_posix() in _WHEELS else ["--sdist"]
            _run("build", *flags, "--outdir", staging, folder)
        for wheel in list(Path(staging).glob("*-linux_*.whl")):
            # This names the oldest glibc that has every symbol which the libraries use.
            _run("auditwheel", "repair", "--exclude", _FROM_CORE, "--wheel-dir", staging, wheel)
            wheel.unlink()
        for file in sorted(Path(staging).iterdir()):
            print(file.replace(output / file.name))


if __name__ == "__main__":
    main()
