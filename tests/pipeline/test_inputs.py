"""Several inputs, folders and globs, and trials with a limit."""

import json

import pytest

from llamaloom.cli import main
from llamaloom.errors import InputError
from tests.pipeline import KEEP, numbered, read_jsonl, run, write_jsonl, write_pipeline


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.txt": "one\r\ntwo", "sub/b.md": "\ufeffthree", ".hidden": "x", "~$a.txt": "x"}
    files = {f"docs[1]/{name}": text for name, text in files.items()}
    for name, text in (files | {"1.csv": "id,text\n1,a", "2.csv": "text;n\nb;2\nc;3;4"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return write_pipeline(tmp_path, KEEP)


def test_several_inputs_follow_each_other(job, tmp_path, capsys):
    (tmp_path / "3.json").write_text('[{"text": "d"}]')
    flags = ["-i", "1.csv", "-i", "2.csv", "-i", "3.json", "-o", "out.csv"]
    assert main(["pipeline", *flags, str(job)]) == 3
    assert "2.csv, line 3: It has 3 cells" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "id,text,n\n1,a,\n,b,2\n,d,\n"
    assert read_jsonl(tmp_path / "out.csv.failed.jsonl")[0]["place"] == "2.csv, line 3"


def test_each_input_needs_the_fields(tmp_path):
    job = write_pipeline(tmp_path, "[[steps]]\nuses = 'filter'\nwhere = 'id > 0'")
    with pytest.raises(InputError, match=r"which 2\.csv does not have"):
        run(job, ["1.csv", "2.csv"], "out.csv")


def test_a_files_inputs_are_relative_to_it(tmp_path):
    text = "input = ['../../1.csv', '*.md']\noutput = 'out.json'\n" + KEEP
    assert main(["pipeline", str(write_pipeline(sub := tmp_path / "docs[1]/sub", text))]) == 0
    assert [one["text"] for one in json.loads((sub / "out.json").read_text())] == ["a", "three"]


def test_each_file_of_a_folder_or_a_glob_is_a_record(job, tmp_path):
    expected = [{"path": "a.txt", "text": "one\ntwo"}, {"path": "sub/b.md", "text": "three"}]
    (tmp_path / "docs[1]/c.pdf").write_bytes(b"%PDF-1.7")
    out = tmp_path / "out.jsonl"
    assert run(job, "docs[1]", out, said=(said := [])).failed == 1
    assert read_jsonl(out) == expected and "c.pdf: It is a PDF" in said[0]
    run(job, ["docs[1]/**/*.md", "docs[1]/*.txt", "docs[1]/a.*"], out)
    assert read_jsonl(out) == expected[::-1]
    run(job, "*.csv", out, format="csv")
    assert [one["text"] for one in read_jsonl(out)] == ["a", "b"]
    with pytest.raises(InputError, match=r"\*.rst has no file"):
        run(job, "*.rst", out)


def test_an_output_within_the_input_is_no_input(tmp_path):
    job = write_pipeline(folder := tmp_path / "docs[1]", KEEP)
    (folder / "bad.txt").write_bytes(b"\xff")
    for name, limit in ("out.csv", None), ("out.csv", 9), ("out.csv", None), ("other.csv", None):
        done = run(job, folder, folder / name, limit=limit, restart=True)
        assert (done.written, done.failed) == (2, 1)
    for _ in range(2):
        assert run(job, "*.csv", "3.csv", format="csv").written == 2


def test_a_trial_replaces_only_a_trial(job, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", numbered(9)), tmp_path / "out.jsonl"
    for limit in 3, 2, None:
        run(job, source, out, limit=limit)
        assert read_jsonl(out) == numbered(limit or 9)
    for restart in False, True:
        run(job, source, out, limit=2, restart=restart, said=(said := []))
        assert read_jsonl(out) == numbered(9) and "out.trial.jsonl" in said[0]
        assert read_jsonl(tmp_path / "out.trial.jsonl") == numbered(2)
    run(job, source, out, said=(said := []))
    assert "up to date" in said[0]
