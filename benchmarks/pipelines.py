"""A pipeline against a loop over llama-cpp-python, and its memory by the number of records."""

import csv
import functools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from .models import label, model_path
from .workers import peer_python

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2:Q8_0"
_TASKS: dict[str, dict[str, Any]] = {
    "One of two labels": {
        "instruction": "Is this review positive or negative? ",
        "choices": ["positive", "negative"],
        "max_tokens": 16,
        "records": 500,
    },
    "A summary of up to 12 tokens": {
        "instruction": "Sum up this review in a few words. ",
        "max_tokens": 12,
        "records": 200,
    },
}
_TRIAL = 20
_THINGS = "kettle blender lamp backpack keyboard jacket tent camera chair watch"
_OPENINGS = "This My The Our That"
_VERDICTS = (
    ("works perfectly", "is well made", "was a bargain", "looks great", "exceeded my hopes"),
    ("broke at once", "feels cheap", "was a waste of money", "arrived damaged", "is useless"),
)
_ENDINGS = (
    ("I would buy it again.", "Highly recommended!", "Five stars.", "We are very happy."),
    ("I want a refund.", "Never again!", "One star.", "We are very disappointed."),
)
# The peak that getrusage reports is inherited from the parent; the one in /proc is not.
_PEAK_SCRIPT = """
import sys, llamaloom.cli
assert llamaloom.cli.main(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def report_speed(model: str, *, threads: int, rounds: int) -> None:
    print(f"\n{label(model)}")
    print("\n| Task | Records | A second | The loop's | Ratio | The same answers |")
    print("|---|---|---|---|---|---|")
    for name, given in _TASKS.items():
        with tempfile.TemporaryDirectory() as folder:
            task = given | {"model": str(model_path(model)), "threads": threads}
            cells = _compare(Path(folder), task, rounds)
            print(f"| {name} | {task['records']} | {' | '.join(cells)} |", flush=True)


def _compare(folder: Path, task: dict[str, Any], rounds: int) -> list[str]:
    source, own, other = folder / "in.csv", folder / "ours.jsonl", folder / "theirs.jsonl"
    step = {"name": "said", "uses": "chat", "prompt": task["instruction"] + "{{ text }}"}
    step |= {"sampling.temperature": 0, "sampling.max_tokens": task["max_tokens"]}
    step |= {"choices": task["choices"]} if "choices" in task else {}
    command = _command(folder, task["model"], step, task["threads"], own)
    python, script = peer_python(), Path(__file__).with_name("run_loop.py")

    def theirs(flash: bool) -> float:
        settings = task | {"flash": flash, "input": str(source), "output": str(other)}
        return _seconds([python, "-I", script, json.dumps(settings)])

    _write_reviews(source, _TRIAL)
    flash = min((True, False, True, False), key=theirs)
    _write_reviews(source, count := task["records"])
    ours = functools.partial(_seconds, [sys.executable, "-m", "llamaloom", *command])
    times = [
        (theirs(flash), ours())[::-1] if turn % 2 else (ours(), theirs(flash))
        for turn in range(rounds)
    ]
    ratios = [peer / mine for mine, peer in times]
    answers = ([json.loads(x)["said"] for x in f.read_text().splitlines()] for f in (own, other))
    return [
        *(f"{count / median(seconds):.1f}" for seconds in zip(*times, strict=True)),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{sum(a == b for a, b in zip(*answers, strict=True)) / count:.0%}",
    ]


def report_memory(*, threads: int) -> None:
    print("\n| Job | Records | Seconds | Peak MB |\n|---|---|---|---|")
    for count in 10_000, 100_000:
        with tempfile.TemporaryDirectory() as name:
            _write_reviews((folder := Path(name)) / "in.csv", count)
            step, output = {"name": "vector", "uses": "embed"}, folder / "out.parquet"
            command = _command(folder, str(model_path(_EMBEDDER)), step, threads, output)
            started = time.perf_counter()
            peak = int(subprocess.check_output([sys.executable, "-c", _PEAK_SCRIPT, *command]))
            cells = f"{count:,} | {time.perf_counter() - started:.0f} | {peak * 1024 / 1e6:.0f}"
            print(f"| {label(_EMBEDDER)}, CSV to Parquet | {cells} |", flush=True)


def _command(
    folder: Path, model: str, step: dict[str, Any], threads: int, output: Path
) -> list[str]:
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items())
    (file := folder / "job.toml").write_text(
        f"[models.m]\nsource = {json.dumps(model)}\n[[steps]]\n{keys}"
    )
    flags = "-i", folder / "in.csv", "-o", output, "-t", threads, "--restart", "--quiet"
    return ["pipeline", str(file), *map(str, flags)]


def _write_reviews(path: Path, count: int) -> None:
    """Of about 20 tokens each."""
    chance = random.Random(0)
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["id", "text"])
        for number in range(count):
            mood, thing = chance.randrange(2), chance.choice(_THINGS.split())
            verdicts = " and ".join(chance.sample(_VERDICTS[mood], 2))
            opening = f"{chance.choice(_OPENINGS.split())} ${chance.randint(10, 999)} {thing}"
            writer.writerow([number, f"{opening} {verdicts}. {chance.choice(_ENDINGS[mood])}"])


def _seconds(command: list[Any]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - started
