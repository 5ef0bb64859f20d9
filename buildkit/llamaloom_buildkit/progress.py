"""Tells a waiting user how a long build is getting on."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

_STEP = re.compile(r"\[(\d+)/(\d+)\]")
_SECONDS_BETWEEN = 20


def tell(text: str) -> None:
    """Write to the build log and to the terminal: pip shows the log only after a failure."""
    print(f"llamaloom: {text}", flush=True)
    name = "CONOUT$" if os.name == "nt" else "/dev/tty"
    with contextlib.suppress(OSError), open(name, "w", encoding="utf-8") as terminal:
        terminal.write(f"\n  llamaloom: {text}\n")


def succeeds_with_progress(command: Sequence[str | Path], label: str) -> bool:
    """Run Ninja with its output in the build log, and report its count of steps now and then."""
    started = told = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            now = time.monotonic()
            if (step := _STEP.match(line)) and now - told >= _SECONDS_BETWEEN:
                told = now
                tell(f"{label}: step {step[1]} of {step[2]} after {(now - started) / 60:.0f} min")
    return process.returncode == 0
