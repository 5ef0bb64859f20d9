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
        (["-r", 0], "nothing to measure"),
        ([], "-m or -hf"),
    ],
)
def test_bad_flags_are_named(flags, message):
    assert message in llamaloom("bench", *flags).stderr
