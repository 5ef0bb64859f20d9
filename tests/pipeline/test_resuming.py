"""The command as a whole: pipes, failures, kills and changes."""

import json
import random
import shutil
import signal
import subprocess

import pytest

from llamaloom.errors import InputError
from llamaloom.pipeline.journal import Journal
from llamaloom.pipeline.outputs import failures_of
from tests.cli import COMMAND, llamaloom
from tests.models import rewritten, with_one_weight_changed
from tests.pipeline import SAMPLED, numbered, read_jsonl, run, write_jsonl, write_pipeline
from tests.server import eventually


@pytest.fixture
def job(tiny_file, tmp_path):
    """Its pipeline, input and output."""
    records = numbered(30)
    records[3], records[20] = {"id": 3}, {"id": 20, "text": "long " * 500}
    source = write_jsonl(tmp_path / "in.jsonl", records)
    return write_pipeline(tmp_path, SAMPLED, tiny_file), source, tmp_path / "out.jsonl"


@pytest.fixture
def unfinished(job, monkeypatch):
    """The journal of that job, as it is just before the end."""
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "finish", lambda *_: None)
        run(*job)
    return job[2].with_name(".out.jsonl.journal")


def as_version_1(journal):
    """Such a job kept no answers, so a change stops it."""
    journal.write_text(journal.read_text().replace('_journal":2', '_journal":1'))
    return journal.read_bytes()


def test_failed_records_are_reported_and_the_rest_go_on(job):
    pipeline, source, output = job
    done = llamaloom("pipeline", pipeline, "--input", source, "--output", output)
    assert done.returncode == 3 and "30/30" in done.stderr
    assert "in.jsonl, line 4: said: The field 'text' is missing" in done.stderr
    assert "in.jsonl, line 21: said: The prompt has" in done.stderr
    assert [one["id"] for one in read_jsonl(output)] == [n for n in range(30) if n not in (3, 20)]
    failures = read_jsonl(output.with_name("out.jsonl.failed.jsonl"))
    assert [(one["line"], one["record"]["id"]) for one in failures] == [(4, 3), (21, 20)]
    again = llamaloom("pipeline", pipeline, "-o", output, stdin=source.read_bytes())
    assert again.returncode == 3 and "up to date" in again.stderr


def test_a_pipe_is_answered_before_it_ends(job):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "pipeline", job[0]], text=True, **pipes) as process:
        for text in "one fox", "two":
            print(text, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["text"] == text
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
        assert "Traceback" not in process.stderr.read()


@pytest.mark.usefixtures("own_products")
def test_after_kills_the_same_command_gives_the_same_file(small_file, tmp_path):
    pipeline = write_pipeline(tmp_path, SAMPLED, small_file)
    source, output = write_jsonl(tmp_path / "in.jsonl", numbered(600)), tmp_path / "out.csv"
    run(pipeline, source, tmp_path / "whole.csv")
    command, journal = ["pipeline", pipeline, "-i", source, "-o", output], ".out.csv.journal"
    (tmp_path / journal).touch()
    for lines, number in (2, signal.SIGKILL), (120, signal.SIGTERM), (260, signal.SIGKILL):
        with subprocess.Popen([*COMMAND, *command], stderr=subprocess.DEVNULL) as process:
            eventually(lambda n=lines: (tmp_path / journal).read_bytes().count(b"\n") >= n)
            process.send_signal(number)
        assert process.returncode and not output.exists()
    done = llamaloom(*command)
    assert done.returncode == 0 and "resuming after" in done.stderr
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.usefixtures("own_products")
def test_a_journal_may_end_at_any_byte(job, unfinished):
    whole, expected, chance = unfinished.read_bytes(), job[2].read_bytes(), random.Random(0)
    for end in 0, 20, whole.index(b"\n") + 1, len(whole), *chance.sample(range(len(whole)), 12):
        unfinished.write_bytes(whole[:end] + b"\0" * chance.choice([0, 100]))
        job[2].unlink()
        failures_of(job[2]).unlink()
        assert run(*job).failed == 2 and job[2].read_bytes() == expected


@pytest.mark.parametrize(
    ("changed", "old", "new", "said"),
    [
        (0, "The ", "A ", "pipeline"),
        (0, "seed = 7", "seed = 8", "pipeline"),
        (0, "[[steps]]", "cache_type_k = 'q8_0'\n[[steps]]", "pipeline"),
        (1, "number 29", "number 28", "input"),
    ],
)
def test_a_change_is_not_mixed_into_a_journal_of_version_1(
    job, unfinished, changed, old, new, said
):
    noted = as_version_1(unfinished)
    job[changed].write_text(job[changed].read_text().replace(old, new))
    with pytest.raises(InputError, match=f"The {said} changed.*--restart"):
        run(*job)
    assert unfinished.read_bytes() == noted and run(*job, restart=True).written == 28
    job[changed].write_text(job[changed].read_text().replace(new, old, 1))
    assert run(*job, said=(told := [])).written == 28 and "is made again" in told[0]


@pytest.mark.parametrize(
    "outcome",
    ['{"other": 1}, null', "7, null", "null, []", '{"said": %s}, null' % ("[" * 99 + "]" * 99)],
)
def test_an_entry_of_another_shape_is_done_again(job, unfinished, outcome):
    lines, expected = unfinished.read_text().splitlines(True), job[2].read_bytes()
    lines[5] = f"[{json.loads(lines[5])[0]}, {outcome}]\n"
    unfinished.write_text("".join(lines))
    job[2].unlink()
    assert run(*job).failed == 2 and job[2].read_bytes() == expected


def test_other_weights_or_metadata_are_a_change(job, small_file, tiny_file, unfinished, tmp_path):
    edited = rewritten(tiny_file, tmp_path / "edited.gguf", keys={"llama.rope.freq_base": 7.0})
    as_version_1(unfinished)
    for model in small_file, edited:
        write_pipeline(tmp_path, SAMPLED, model)
        with pytest.raises(InputError, match="The pipeline changed"):
            run(*job)


def test_any_byte_of_a_model_is_a_change(job, tiny_file, tmp_path, monkeypatch):
    model = tmp_path / "model.gguf"
    write_pipeline(tmp_path, SAMPLED, with_one_weight_changed(tiny_file, model))
    run(*job)
    shutil.copy(tiny_file, model)
    monkeypatch.setattr(Journal, "finish", lambda *_: None)
    run(*job, said=(said := []))
    assert "the model changed" in said[0]
    with_one_weight_changed(tiny_file, model)
    job[2].unlink()
    failures_of(job[2]).unlink()
    assert run(*job, said=(said := [])).reused == 0 and "resuming" not in str(said)


def test_a_finished_journal_without_the_models_digest_gets_it(job):
    tally, journal = run(*job), job[2].with_name(".out.jsonl.journal")
    head, summary = read_jsonl(journal)
    models = head.pop("models")
    del head["replaceable"], summary["failures"], summary["records"]["cut"]
    write_jsonl(journal, [head, summary])
    assert run(*job, said=(said := [])).written == tally.written and "up to date" in said[0]
    assert read_jsonl(journal) == [head | {"models": models}, summary]


def test_cut_answers_are_counted_also_after_a_resume(job, unfinished):
    done = llamaloom("pipeline", job[0], "-i", job[1], "-o", job[2])
    assert "resuming after 30" in done.stderr and "28 answers cut off by max_tokens" in done.stderr
    assert run(*job).cut == 28


def test_comments_and_threads_are_no_change(job, unfinished):
    job[0].write_text(job[0].read_text().replace("[[steps]]", "n_threads = 1 # Few\n[[steps]]"))
    run(*job, said=(said := []))
    assert "resuming after 30 of 30 records" in said


def test_nothing_is_written_over_by_mistake(job):
    pipeline, source, output = job
    with pytest.raises(InputError, match="is an input"):
        run(pipeline, source, source)
    other = Journal(output)
    with pytest.raises(InputError, match="Another run"):
        run(*job)
    other.close()
