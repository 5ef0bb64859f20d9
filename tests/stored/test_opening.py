"""What each release stored opens whole."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from llamaloom import DiskCache, Engine, State, tools
from llamaloom.convert.quantize.imatrix import read_importance
from llamaloom.hub.request import HubRequest
from llamaloom.modelfile.ngrams import read_ngrams
from tests.cli import llamaloom
from tests.pipeline import read_jsonl
from tests.server import serving
from tests.server.page_helpers import Tab, chromium
from tests.stored import IMAGE, TEXT, unpack, write_encoder, write_mtp_model

MODEL = "model.gguf"


@pytest.fixture(autouse=True, params=["0.1"])
def release(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def answer(engine, **options):
    done = engine.generate("a fox!", max_tokens=1, temperature=0, logprobs=0, **options)
    return done.usage.cached_tokens, done.logprobs[0].logprob


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_state_gives_what_its_prompt_gives(kind):
    types = {"cache_type_k": kind.lower(), "cache_type_v": kind.lower()}
    with Engine(MODEL, **types) as fresh, Engine(MODEL, **types) as restored:
        restored.load_state(state := State.load(f"{kind}.state"))
        assert answer(restored) == (state.n_tokens - 1, pytest.approx(answer(fresh)[1], abs=0.01))


@pytest.mark.parametrize("mtp", [True, False])
def test_a_state_with_an_mtp_layers_cache_gives_what_its_prompt_gives(mtp, tmp_path):
    unpack("0.2", tmp_path)
    write_mtp_model(model := tmp_path / "mtp.gguf")
    with Engine(model, mtp=mtp) as fresh, Engine(model, mtp=mtp) as restored:
        restored.load_state(state := State.load(tmp_path / "mtp.state"))
        assert answer(restored) == (state.n_tokens - 1, pytest.approx(answer(fresh)[1], abs=0.01))


def test_a_folder_of_states_serves_as_a_prompt_cache():
    Path("cache").mkdir()
    kept = State.load("F16.state").n_tokens - 1
    Path("F16.state").rename(f"cache/{'0' * 32}.state")
    with Engine(MODEL, cache=DiskCache("cache")) as engine:
        assert answer(engine)[0] == kept


def test_a_disk_caches_segments_give_what_their_prompt_gives(tmp_path):
    unpack("0.2", tmp_path)
    with Engine(MODEL) as fresh, Engine(MODEL) as restored:
        restored.load_state(state := DiskCache(tmp_path)[fresh.tokenize("a fox")])
        assert state.input_ids.tolist() == fresh.tokenize("a fox")
        assert answer(restored) == (state.n_tokens, pytest.approx(answer(fresh)[1], abs=0.01))


def test_a_state_with_an_image_gives_what_its_prompt_gives(tmp_path):
    unpack("0.2", tmp_path)
    write_encoder(mmproj := "mmproj.gguf")
    with Engine(MODEL, mmproj=mmproj) as fresh, Engine(MODEL, mmproj=mmproj) as restored:
        tokens = restored.load_state("image.state")
        _, logprob = answer(fresh, images=IMAGE)
        assert answer(restored, images=IMAGE) == (len(tokens) - 1, pytest.approx(logprob, abs=0.01))


def test_a_pipeline_goes_on_from_its_journal():
    # No run would give this answer, so it can only come from the journal.
    journal = Path("output.jsonl.journal").read_text().replace("beast", "noted")
    Path(".output.jsonl.journal").write_text(journal)
    done = llamaloom("pipeline", "job.toml", "--input", "input.csv", "--output", "output.jsonl")
    assert done.returncode == 0, done.stderr
    rows = [tuple(row.values()) for row in read_jsonl(Path("output.jsonl"))]
    assert rows == [("fox", "noted"), ("dog", "beast"), ("cat", "beast")]


def test_a_record_of_the_cache_finds_its_file():
    [record] = Path().glob("owner--name-*.json")
    Path("records").mkdir()
    record.rename("records" / record)
    places = {"cache": Path(), "downloads": Path("downloads"), "endpoint": "https://hub.example"}
    assert dataclasses.replace(
        HubRequest.make("owner/name", "F32"), **places
    ).record.load() == Path(MODEL)


def test_saved_logits_are_the_models_own():
    assert abs(tools.perplexity(MODEL, base_logits="base.kld").divergence.mean) < 1e-3


def test_an_importance_matrix_is_what_its_text_gives():
    tools.imatrix(MODEL, text=TEXT * 2, n_ctx=8, output="new.gguf")
    old, new = (read_importance(Path(name)).entries for name in ("imatrix.gguf", "new.gguf"))
    assert old.keys() == new.keys() and len(old) == 7
    for name, entry in old.items():
        np.testing.assert_allclose(entry.means, new[name].means, rtol=0.01)


def test_a_lookup_cache_is_what_its_text_gives():
    tools.lookup_create(MODEL, text=TEXT, output="new.bin")
    old, new = (dict(read_ngrams(name, vocab_size=259)) for name in ("lookup.bin", "new.bin"))
    assert old == new and old[ord("f") + 3, ord("o") + 3][0] == ord("x") + 3


def test_the_page_opens_its_conversations_and_settings():
    later = json.loads((Path(__file__).parent / "0.2/browser.json").read_text())
    kept = json.loads(Path("browser.json").read_text())
    with chromium() as browser, serving("--config", "job.toml") as server:
        tab = Tab(browser.new_context()).open(server.url)
        tab.stored(*kept["records"], *later["records"])
        settings = json.dumps(kept["settings"])
        tab.page.evaluate("text => localStorage.setItem('llamaloom:/:settings', text)", settings)
        tab.reload()
        tab.conversations.filter(has_text="Colours").click()
        expect(tab.answers).to_have_text(["", "Crimson."])
        tab.button("Previous version").click()
        expect(tab.answers).to_have_text(["Red."])
        tab.conversations.filter(has_text="A dot").click()
        expect(tab.answers).to_have_text("Red.")
        expect(tab.page.get_by_alt_text("dot.png")).to_have_attribute(
            "src", kept["records"][2]["url"]
        )
        tab.conversations.filter(has_text="A sum").click()
        expect(tab.answers).to_have_text("It is 5.")
        tab.send("And 1?")
        assert tab.history()[0] == ("system", "Be brief.") and tab.sent[-1]["temperature"] == 0.25
