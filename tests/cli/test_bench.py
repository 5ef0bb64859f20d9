import csv
import json

import pytest

from tests.cli import llamaloom


def test_every_combination_is_measured_under_llama_benchs_names(tiny_file):
    flags = ["-p", "8,16", "-n", 4, "-d", "0,20", "-t", 1, "-fa", "0,1", "-r", 2, "-o", "json"]
    rows = json.loads(llamaloom("bench", "-m", tiny_file, *flags).stdout)
    assert [(r["flash_attn"], r["n_depth"], r["n_prompt"], r["n_gen"]) for r in rows] == [
        (flash, depth, *test)
        for flash in (False, True)
        for depth in (0, 20)
        for test in ((8, 0), (16, 0), (0, 4))
    ]
    for row in rows:
        rates = [1e9 * (row["n_prompt"] + row["n_gen"]) / ns for ns in row["samples_ns"]]
        assert row["avg_ts"] == pytest.approx(sum(rates) / 2)
        assert (row["model_type"], row["n_threads"]) == ("llama F32", 1)


def test_markdown_and_csv_have_a_row_for_each_test(tiny_file):
    flags = ["bench", "-m", tiny_file, "-p", 8, "-n", 4, "-d", 3, "-r", 1]
    table = [line.split("|") for line in llamaloom(*flags).stdout.splitlines()]
    assert [cells[-3].strip(" -") for cells in table] == ["test", ":", "pp8 @ d3", "tg4 @ d3"]
    rows = list(csv.DictReader(llamaloom(*flags, "-o", "csv").stdout.splitlines()))
    assert [(row["n_prompt"], row["n_gen"]) for row in rows] == [("8", "0"), ("0", "4")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "x"], "'x' is not a whole number"),
        (["-p", "0-8*2"], "is not a range"),
        (["-r", 0], "nothing to measure"),
        ([], "-m or -hf"),
    ],
)
def test_bad_flags_are_named(flags, message):
    assert message in llamaloom("bench", *flags).stderr


@pytest.mark.parametrize(("flags", "held"), [([], [24, 72]), (["-pps"], [24, 32])])
def test_batched_bench_runs_separate_and_shared_prompts(any_file, flags, held):
    sizes = ["-npp", 20, "-ntg", 4, "-npl", "1,3", "--output-format", "jsonl"]
    done = llamaloom("batched-bench", "-m", any_file, *sizes, *flags)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["n_kv"] for row in rows] == held
    assert rows[1]["speed_tg"] == pytest.approx(12 / rows[1]["t_tg"])


def test_ranges_both_phases_and_swept_options_have_llama_benchs_spellings(small_file):
    flags = ["-pp", "4-16*2", "-tg", 0, "-pg", "4,2", "-ctk", "f16,q8_0", "-mmp", 0, "-r", 1]
    done = llamaloom("bench", "-m", small_file, *flags, "--no-warmup")
    titles, _, *rows = ([c.strip() for c in line.split("|")] for line in done.stdout.splitlines())
    assert [(row[titles.index("type_k")], row[titles.index("test")]) for row in rows] == [
        (kind, test) for kind in ("f16", "q8_0") for test in ("pp4", "pp8", "pp16", "pp4+tg2")
    ]
