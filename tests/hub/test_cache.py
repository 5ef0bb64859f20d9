import pytest

from llamaloom import tools
from llamaloom.errors import InputError
from llamaloom.hub import fetch_model
from tests.convert.helpers import Converted
from tests.tools import as_json


def test_a_repository_converts_into_the_current_folder(hub, checkpoint, tmp_path, monkeypatch):
    hub.publish("acme/tiny", checkpoint | {"README.md": b"---\nlicense: mit\n---\n"})
    monkeypatch.chdir(tmp_path)
    assert as_json("convert", "acme/tiny", "--outtype", "q8_0")["files"] == ["tiny-Q8_0.gguf"]
    keys = Converted("tiny-Q8_0.gguf").keys
    assert (keys["general.name"], keys["general.license"]) == ("tiny", "mit")
    assert [(entry.name, entry.kind) for entry in tools.list_cache()] == [("acme/tiny", "download")]


def test_clearing_takes_what_is_named_and_spares_other_programs(hub, checkpoint, tmp_path):
    (foreign := tmp_path / "downloads" / "models--other--model" / "snapshots").mkdir(parents=True)
    for name in "acme/one", "acme/two":
        hub.publish(name, checkpoint)
    one, two = map(fetch_model, ["acme/one", "acme/two"])
    listed = as_json("cache")
    assert [entry["kind"] for entry in listed] == ["converted"] * 2 + ["download"] * 2
    assert listed[0]["size"] == one.stat().st_size
    with pytest.raises(InputError, match="Nothing in the cache is named 'three'"):
        tools.clear_cache(["one", "three"])
    assert [entry["path"] for entry in as_json("cache", "clear", "ONE")] == [str(one)]
    assert (one.exists(), two.exists()) == (False, True)
    assert len(tools.clear_cache(downloads=True)) == 3
    assert (tools.list_cache(), foreign.exists()) == ([], True)
    assert fetch_model("acme/one").exists()
