"""Runs one target in this process: `python -m fuzz.child TARGET FOLDER SCRATCH SECONDS`."""

import faulthandler
import gc
import importlib
import itertools
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from types import ModuleType

from .findings import kind_of, record

SECONDS_PER_INPUT = 20
RESIDENT_MIB = 2048
_MAPPED_BYTES = 8 << 30
_BATCH = 32


def is_forked(name: str) -> bool:
    """Read from its text, because atheris must see a target's imports happen."""
    return "\nFORKED = True" in (Path(__file__).parent / "targets" / f"{name}.py").read_text()


def attempt(target: ModuleType, data: bytes, folder: Path, scratch: Path) -> None:
    from llamaloom.errors import LlamaloomError

    try:
        target.run(data, scratch)
    except LlamaloomError:
        pass
    except Exception as error:
        record(folder / "findings", kind_of(error), data, traceback.format_exc())


def mutate(name: str, folder: Path, scratch: Path, seconds: int) -> None:
    import atheris

    packages = ["llamaloom", "llamaloom_chat_formats", "llamaloom_samplers", "llamaloom_tokenizers"]
    with atheris.instrument_imports(include=packages, enable_loader_override=False):
        target = importlib.import_module(f"fuzz.targets.{name}")
        seeds = list(target.seeds(scratch))
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "timeout": SECONDS_PER_INPUT,
        "report_slow_units": SECONDS_PER_INPUT,
        "rss_limit_mb": RESIDENT_MIB,
        "max_len": max([getattr(target, "MAX_BYTES", 4096), *map(len, seeds)]),
        "artifact_prefix": f"{folder}/findings/",
        "print_final_stats": 1,
    }
    if words := getattr(target, "WORDS", None):
        escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
        (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
        flags["dict"] = folder / "words"
    arguments = [name, str(folder / "corpus"), *(f"-{k}={v}" for k, v in flags.items())]
    atheris.Setup(arguments, lambda data: attempt(target, data, folder, scratch))
    atheris.Fuzz()


def fork_batches(name: str, folder: Path, scratch: Path, seconds: int) -> None:
    """A fork that dies takes the rest of its batch with it."""
    target, count, end = importlib.import_module(f"fuzz.targets.{name}"), 0, 0.0
    seeds, output, reached = iter(target.seeds(scratch)), scratch / "output", scratch / "reached"
    while batch := list(itertools.islice(seeds, _BATCH)):
        end = end or time.monotonic() + seconds
        gc.freeze()  # Or a collection would copy most of the parent's pages.
        if not (child := os.fork()):
            try:
                faulthandler.enable()
                faulthandler.register(signal.SIGALRM, chain=True)
                for number, data in enumerate(batch):
                    reached.write_text(str(number))
                    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                    signal.alarm(SECONDS_PER_INPUT)
                    attempt(target, data, folder, scratch)
                    if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10 > RESIDENT_MIB:
                        os._exit(1)
            finally:
                os._exit(0)
        status, number = os.waitpid(child, 0)[1], int(reached.read_text())
        count += number + 1
        if status:
            data, report = batch[number], output.read_text(errors="replace")
            cause = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "memory"
            place = next((line for line in report.splitlines() if line.strip()), "")
            kind = f"{cause} {place if cause == 'SIGABRT' else repr(data[:200])}"
            record(folder / "findings", kind, data, report)
        if time.monotonic() > end:
            break
    print(f"stat::number_of_executed_units: {count}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (_MAPPED_BYTES, _MAPPED_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    name, folder, scratch, seconds = sys.argv[1:]
    (fork_batches if is_forked(name) else mutate)(name, Path(folder), Path(scratch), int(seconds))
