"""A journal of version 2 and a cache of answers open whole."""

from pathlib import Path

import pytest

from llamaloom.pipeline import identity
from tests.pipeline import read_jsonl, run
from tests.stored import unpack

JOB = "job.toml", "input.csv", Path("output.jsonl")


@pytest.fixture(autouse=True)
def releases(tmp_path, monkeypatch):
    unpack("0.1", tmp_path)
    unpack("0.2", tmp_path)
    monkeypatch.chdir(tmp_path)


def doctored(sample, name):
    """No run would give this answer, so it can only come from the sample."""
    Path(name).write_bytes(Path(sample).read_bytes().replace(b"beast", b"noted"))


def test_a_trial_goes_on_from_its_journal():
    doctored("trial.jsonl.journal", ".output.jsonl.journal")
    run(*JOB, limit=2)
    assert read_jsonl(JOB[2]) == [{"text": "fox", "animal": "noted"}]


def test_answers_are_reused(monkeypatch):
    monkeypatch.setattr(identity, "__version__", "0.1.0")  # Another release computes them again.
    doctored("output.jsonl.answers", ".output.jsonl.answers")
    assert run(*JOB).reused == 2
    assert [one["animal"] for one in read_jsonl(JOB[2])] == ["noted", "beast", "beast"]
