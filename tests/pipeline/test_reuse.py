"""A rerun computes only what changed, and gives what a fresh run gives. Images are among that."""

import base64

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamaloom import Engine
from llamaloom.engine.model import LoadedModel
from llamaloom.errors import InputError
from llamaloom.pipeline import flow
from llamaloom.pipeline.outputs import Outputs
from tests.pipeline import SAMPLED, numbered, read_jsonl, run, write_jsonl, write_pipeline
from tests.stored import write_encoder, write_model

pytestmark = pytest.mark.usefixtures("own_products")
TWO = SAMPLED + SAMPLED.replace('"said"', '"more"').replace(
    "The {{ text }}", "A {{ said }}{{ id }}"
)
SEEING = """
[[steps]]
name = "seen"
uses = "chat"
prompt = "a fox"
images = "{{ path }}"
sampling = { temperature = 0, max_tokens = 4, ignore_eos = true }
[[steps]]
name = "kind"
uses = "classify"
prompt = "a fox"
images = ["{{ path }}"]
choices = ["a", "b"]
"""
ENCODER = "mmproj = 'mmproj.gguf'\nchat_template = '{{ messages[0].content }}'"
RED, BLUE = (b"P6 1 1 255 " + colour for colour in (b"\xff\0\0", b"\0\0\xff"))


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Runs a job, and gives its records and how many answers the models computed."""
    write_model(model := tmp_path / "model.gguf")
    calls, arun = [], LoadedModel.arun
    monkeypatch.setattr(LoadedModel, "arun", lambda *given: calls.append(1) or arun(*given))

    def once(steps, source, options="", output="out.jsonl", **more):
        calls.clear()
        if isinstance(source, list):
            source = write_jsonl(tmp_path / "in.jsonl", source)
        run(write_pipeline(tmp_path, steps, model, options), source, tmp_path / output, **more)
        return read_jsonl(tmp_path / output), len(calls)

    return once


@pytest.mark.parametrize(
    ("steps", "records", "options", "computed"),
    [
        (TWO, [{"id": 9, "text": "new"}, *numbered(4)[::-1]], "", 2),
        (TWO, [one | {"note": "x"} for one in numbered(3)], "", 0),
        (TWO.replace("A {{", "An {{"), numbered(4), "", 4),
        (TWO + "[[steps]]\nuses = 'filter'\nwhere = 'id'", numbered(4), "", 0),
        (TWO.replace("seed = 7", "seed = 8"), numbered(4), "", 8),
        (TWO, numbered(4), "rope_freq_base = 7", 8),
    ],
    ids=["row", "column", "prompt", "filter", "seed", "option"],
)
def test_only_what_changed_is_computed(rerun, steps, records, options, computed):
    assert rerun(TWO, numbered(4))[1] == 8
    fresh, _ = rerun(steps, records, options, "fresh.jsonl")
    assert rerun(steps, records, options) == (fresh, computed)


def test_a_trials_and_an_interrupted_jobs_answers_are_reused(rerun, monkeypatch):
    assert rerun(TWO, numbered(4), limit=1)[1] == 2
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Outputs, "publish", lambda *_: 1 / 0)
        rerun(TWO, numbered(4))
    records, computed = rerun(TWO, numbered(5))
    assert computed == 2 and rerun(TWO, numbered(5), restart=True) == (records, 10)
    monkeypatch.setattr(flow, "LoadedModel", None)  # With nothing new, none is loaded.
    assert rerun(TWO, numbered(2)) == (records[:2], 0)


def test_records_with_one_prompt_keep_their_own_draws(rerun):
    steps = SAMPLED.replace("temperature = 1, seed = 7", "temperature = 99, min_p = 0")
    steps = steps.replace("max_tokens = 6", "max_tokens = 30")
    before, _ = rerun(steps, [{"text": "a"}] * 3)
    after, computed = rerun(steps, [{"text": "a"}] * 4)
    assert (after[:3], computed) == (before, 1) and len({one["said"] for one in after}) == 4


def test_steps_see_each_image_and_notice_a_new_one(rerun, tmp_path):
    write_encoder(tmp_path / "mmproj.gguf")
    (folder := tmp_path / "photos").mkdir()
    (folder / "1.ppm").write_bytes(RED)
    (folder / "2.ppm").write_bytes(BLUE)
    (red, blue), _ = rerun(SEEING, folder, ENCODER)
    options = {"mmproj": tmp_path / "mmproj.gguf", "chat_template": "{{ messages[0].content }}"}
    with Engine(tmp_path / "model.gguf", **options) as engine:
        for record, image in (red, RED), (blue, BLUE):
            asked = {"images": [image], "temperature": 0, "ignore_eos": True}
            assert record["seen"] == engine.chat("a fox", max_tokens=4, **asked).text
    assert red["kind_probabilities"] != blue["kind_probabilities"]
    (folder / "1.ppm").write_bytes(BLUE)
    (first, second), computed = rerun(SEEING, folder, ENCODER)
    assert (first, second, computed) == (blue | {"path": "1.ppm"}, blue, 2)

    url = "data:image/ppm;base64," + base64.b64encode(RED).decode()
    records = [{"path": one} for one in ("2.ppm", [url], "../model.gguf", "http://127.0.0.1/", "")]
    found, _ = rerun(SEEING, records, ENCODER, image_folder=str(folder), said=(said := []))
    assert found == [blue, red | {"path": [url]}]
    assert all(cause in str(said) for cause in ("is outside", "is a URL", "is blank"))
    pq.write_table(pa.table({"path": [{"bytes": RED, "path": "x"}]}), tmp_path / "in.parquet")
    [found], _ = rerun(SEEING, tmp_path / "in.parquet", ENCODER)
    assert found["kind_probabilities"] == red["kind_probabilities"]
    with pytest.raises(InputError, match="has no vision encoder"):
        rerun(SEEING, folder, ENCODER.partition("\n")[2])
