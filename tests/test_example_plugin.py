"""The tutorial's distribution, installed by pip into a new environment."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.cli import llamaloom

ROOT = Path(__file__).resolve().parents[1]


def test_it_installs_proves_itself_and_runs_from_the_command_line(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    # It borrows what is installed here, which saves compiling core and fetching torch.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    source = shutil.copytree(ROOT / "examples" / "arcee-plugin", tmp_path / "source")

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
    ours = python, "-m", "llamaloom"
    assert "token by token" in call(*ours, "check-family", "arcee", "--keep", tmp_path)
    run = "run", "-m", tmp_path / "checkpoint", "-p", "fox", "-n", 20, "-s", 1
    assert call(*ours, *run, "--top-a", 1) != call(*ours, *run)
    assert "docs/new-model.md" in llamaloom(*run).stderr


def test_the_tutorial_shows_the_examples_own_code():
    tutorial = (ROOT / "docs" / "new-model.md").read_text()
    model = ROOT / "examples" / "arcee-plugin" / "src" / "llamaloom_arcee" / "model.py"
    assert model.read_text().partition("\n\n")[2] in tutorial
