"""The tutorial's distributions, each installed by pip into a new environment."""

import functools
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.cli import llamaloom

ROOT = Path(__file__).resolve().parents[1]


def installed(tmp_path, example):
    """A function that runs Python, in an environment that has the example, beside its source."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    # It borrows what is installed here, which saves compiling core and fetching torch.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    source = shutil.copytree(ROOT / "examples" / example, tmp_path / "source")

    def call(*command):
        done = subprocess.run(
            list(map(str, command)),
            cwd=source,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    return functools.partial(call, python)


def test_it_installs_proves_itself_and_runs_from_the_command_line(tmp_path):
    call, ours = installed(tmp_path, "arcee-plugin"), ("-m", "llamaloom")
    assert "token by token" in call(*ours, "check-family", "arcee", "--keep", tmp_path)
    run = "run", "-m", tmp_path / "checkpoint", "-p", "fox", "-n", 20, "-s", 1
    assert call(*ours, *run, "--top-a", 1) != call(*ours, *run)
    assert "docs/new-model.md" in llamaloom(*run).stderr


def test_a_family_brings_its_own_operation_and_recurrent_layers(tmp_path):
    """Its test compares batches, a saved state and a cached prefix with transformers."""
    assert "1 passed" in installed(tmp_path, "rwkv-plugin")("-m", "pytest", "test_rwkv.py")


def test_the_reference_shows_the_examples_own_code():
    layers = ROOT / "examples" / "rwkv-plugin" / "src" / "llamaloom_rwkv" / "layers.py"
    _, rule, operation, _, shift = layers.read_text().split("\n\n\n")
    assert all(part in (ROOT / "docs" / "nn.md").read_text() for part in (rule, operation, shift))


def test_the_tutorial_shows_the_examples_own_code():
    tutorial = (ROOT / "docs" / "new-model.md").read_text()
    model = ROOT / "examples" / "arcee-plugin" / "src" / "llamaloom_arcee" / "model.py"
    assert model.read_text().partition("\n\n")[2] in tutorial
