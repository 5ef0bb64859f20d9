import json
import shutil

import pytest

from llamaloom.errors import LlamaloomWarning
from llamaloom.hub import fetch_model
from llamaloom.modelfile import ModelFile
from llamaloom_tokenizers.conversion import TransformersConverter
from tests.checkpoints import save_checkpoint
from tests.conftest import SMOLLM
from tests.hub.helpers import (
    REPO,
    SLOW_IMPORTS,
    child_result,
    gguf_files,
    gguf_repo,
    key,
    start_child,
)
from tests.standin_hub import closed_port_url


def test_only_the_chosen_file_is_downloaded(hub):
    files = gguf_repo("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf")
    hub.publish(REPO, files)
    assert fetch_model(REPO).read_bytes() == files["m-Q4_K_M.gguf"]
    assert fetch_model(f"{REPO}:q8_0").read_bytes() == files["m-Q8_0.gguf"]
    assert hub.downloads == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]


def test_all_shards_are_downloaded(hub):
    hub.publish(REPO, gguf_files("Q8_0/m-Q8_0.gguf", shards=3))
    path = fetch_model(REPO)
    assert path.name == "m-Q8_0-00001-of-00003.gguf"
    with ModelFile(path) as file:
        assert len(file.tensors) == 3


def test_named_files_go_to_the_local_dir(hub, tmp_path):
    hub.publish(REPO, gguf_repo("m-F16.gguf", "m-Q8_0.gguf") | {"notes.txt": b"notes"})
    options = {"filename": "*F16.gguf", "additional_files": ["*.txt"], "local_dir": tmp_path / "my"}
    assert fetch_model(REPO, **options) == tmp_path / "my" / "m-F16.gguf"
    (tmp_path / "my" / "notes.txt").unlink()
    fetch_model(REPO, **options)
    assert (tmp_path / "my" / "notes.txt").read_bytes() == b"notes"


def test_only_the_pin_of_a_converting_plugin_gives_another_file(hub, checkpoint, conversions):
    hub.publish(REPO, checkpoint)
    plain = fetch_model(REPO)
    assert fetch_model(REPO, plugins=["llamaloom-samplers"]) == plain
    pinned = fetch_model(REPO, plugins=["llamaloom-tokenizers"])
    assert pinned != plain
    hub.requests.clear()
    assert fetch_model(REPO, plugins=["llamaloom_tokenizers>0"]) == pinned
    assert (fetch_model(REPO), len(conversions), hub.requests) == (plain, 2, [])


def test_the_files_that_a_converter_names_are_downloaded(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(TransformersConverter, "files", ("tokenizer.json", "words.txt"))
    hub.publish(REPO, checkpoint | {"words.txt": b"fox", "notes.txt": b"dog"})
    fetch_model(REPO)
    assert [name for name in hub.downloads if name.endswith(".txt")] == ["words.txt"]


def test_a_checkpoint_is_converted_once_from_the_files_it_needs(
    hub, checkpoint, conversions, cache
):
    extras = ["NOTES.md", "consolidated.safetensors", "onnx/model.onnx", "original/config.json"]
    hub.publish(REPO, checkpoint | dict.fromkeys([*extras, "pytorch_model.bin"], b"unused"))
    path = fetch_model(REPO)
    assert path.parent == cache / "models"
    assert (key(path, "general.name"), key(path, "general.file_type")) == ("model", 7)
    assert fetch_model(f"{REPO}:q8_0") == fetch_model(REPO, revision="main") == path
    assert key(fetch_model(f"{REPO}:Q4_0"), "general.file_type") == 2
    assert conversions == ["Q8_0", "Q4_0"]
    assert sorted(hub.downloads) == sorted(checkpoint)


def test_a_sharded_checkpoint_is_converted(hub, tmp_path):
    save_checkpoint(tmp_path / "saved", max_shard_size="100KB")
    hub.publish(REPO, {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()})
    with ModelFile(fetch_model(REPO)) as file:
        assert len(file.tensors) == 21


def test_a_published_gguf_file_is_preferred_to_converting(hub, checkpoint):
    hub.publish(REPO, checkpoint | gguf_repo("m-Q4_0.gguf"))
    assert fetch_model(REPO).name == "m-Q4_0.gguf"
    assert key(fetch_model(f"{REPO}:F16"), "general.file_type") == 1


def test_cache_dir_and_local_dir_hold_the_conversion(hub, checkpoint, tmp_path, cache):
    hub.publish(REPO, checkpoint)
    assert tmp_path / "own" in fetch_model(REPO, cache_dir=tmp_path / "own").parents
    assert not cache.exists()
    assert not (tmp_path / "downloads").exists()
    path = fetch_model(REPO, local_dir=tmp_path / "my")
    assert list((tmp_path / "my").iterdir()) == [path]
    assert path.name == "model-Q8_0.gguf"


def test_a_file_replaced_in_the_local_dir_is_not_taken_for_the_first(hub, checkpoint, tmp_path):
    hub.publish("one/model", checkpoint)
    hub.publish(
        "two/model", checkpoint | {"chat_template.jinja": checkpoint["chat_template.jinja"].upper()}
    )
    templates = [
        key(fetch_model(repo, local_dir=tmp_path / "my"), "tokenizer.chat_template")
        for repo in ("one/model", "two/model", "one/model")
    ]
    assert templates[0] == templates[2] != templates[1]


@pytest.mark.parametrize("kind", ["gguf", "checkpoint"])
def test_a_cached_model_needs_no_network_and_no_slow_imports(hub, checkpoint, kind):
    hub.publish(REPO, checkpoint if kind == "checkpoint" else gguf_repo("m.gguf"))
    first = fetch_model(REPO)
    hub.requests.clear()
    path, modules = child_result(start_child(f"fetch_model({REPO!r})"))
    assert (path, modules & SLOW_IMPORTS, hub.requests) == (first, set(), [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: text[:-20],
        lambda text: json.dumps(json.loads(text) | {"files": []}),
        lambda text: json.dumps(json.loads(text) | {"files": [{"path": 3}]}),
        lambda text: json.dumps(json.loads(text) | {"version": 99}),
    ],
)
def test_a_damaged_record_is_rebuilt(hub, cache, damage):
    hub.publish(REPO, gguf_repo("m.gguf"))
    path = fetch_model(REPO)
    (record,) = cache.glob("records/*.json")
    whole = record.read_text()
    record.write_text(damage(whole))
    assert fetch_model(REPO) == path
    assert record.read_text() == whole


@pytest.mark.parametrize("kind", ["gguf", "checkpoint"])
def test_a_file_that_is_gone_or_cut_short_is_made_again(hub, checkpoint, kind):
    hub.publish(REPO, checkpoint if kind == "checkpoint" else gguf_repo("m.gguf"))
    path = fetch_model(REPO)
    whole = path.read_bytes()
    path.resolve().unlink()
    assert fetch_model(REPO).read_bytes() == whole
    path.write_bytes(whole[:-10])
    assert fetch_model(REPO).read_bytes() == whole


def test_naming_the_revision_updates(hub):
    old = hub.publish(REPO, gguf_files("m.gguf"))
    fetch_model(REPO)
    hub.publish(REPO, gguf_files("m.gguf", note="second"))
    hub.publish(REPO, gguf_files("m.gguf", note="proposed"), branch="refs/pr/1")
    revisions = [None, "main", None, old, "refs/pr/1"]
    names = [key(fetch_model(REPO, revision=revision), "general.name") for revision in revisions]
    assert [name.split()[1] for name in names] == ["first", "second", "second", "first", "proposed"]
    hub.requests.clear()
    fetch_model(REPO, revision=old)
    assert not hub.requests


def test_an_update_replaces_the_old_conversion(hub, checkpoint, cache):
    hub.publish(REPO, checkpoint)
    fetch_model(REPO)
    hub.publish(REPO, checkpoint | {"chat_template.jinja": b"new"})
    path = fetch_model(REPO, revision="main")
    assert key(path, "tokenizer.chat_template") == "new"
    assert list((cache / "models").iterdir()) == [path]


def test_without_a_network_the_caches_answer(hub, checkpoint, cache, tmp_path):
    hub.publish(REPO, checkpoint)
    hub.publish("owner/gguf", gguf_repo("m-Q8_0.gguf"))
    converted, downloaded = fetch_model(REPO), fetch_model("owner/gguf")
    hub.close()
    with pytest.warns(LlamaloomWarning, match="may not be the latest"):
        assert fetch_model(REPO, revision="main") == converted
    shutil.rmtree(cache)
    with pytest.warns(LlamaloomWarning, match="cannot be reached"):
        assert fetch_model("owner/gguf") == downloaded
    assert key(fetch_model(f"{REPO}:F16", offline=True), "general.file_type") == 1
    copy = fetch_model("owner/gguf", offline=True, local_dir=tmp_path / "my")
    assert (copy.parent, copy.read_bytes()) == (tmp_path / "my", downloaded.read_bytes())


def test_a_stopgap_from_the_cache_does_not_become_the_default(hub):
    hub.publish(REPO, gguf_repo("m-Q2_K.gguf", "m-Q4_K_M.gguf"))
    fetch_model(f"{REPO}:Q2_K")
    assert fetch_model(REPO, offline=True).name == "m-Q2_K.gguf"
    assert fetch_model(REPO).name == "m-Q4_K_M.gguf"


def test_model_endpoint_outranks_hf_endpoint(hub, monkeypatch):
    hub.publish(REPO, gguf_repo("m-F16.gguf", "m-Q8_0.gguf"))
    monkeypatch.setenv("HF_ENDPOINT", closed_port_url())
    assert fetch_model(REPO).name == "m-Q8_0.gguf"
    monkeypatch.delenv("MODEL_ENDPOINT")
    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    assert fetch_model(f"{REPO}:F16").name == "m-F16.gguf"


def test_a_token_opens_a_private_repository_and_is_not_stored(hub, cache, monkeypatch):
    hub.publish(REPO, gguf_repo("m-F16.gguf", "m-Q8_0.gguf"), token="made-up")
    assert fetch_model(REPO, token="made-up").name == "m-Q8_0.gguf"
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch_model(f"{REPO}:F16").name == "m-F16.gguf"
    assert [b"made-up" in path.read_bytes() for path in cache.glob("records/*")] == [False, False]


def test_only_progress_prints(hub, checkpoint, capfd):
    from huggingface_hub.utils import are_progress_bars_disabled

    hub.publish(REPO, checkpoint)
    hub.publish("owner/other", checkpoint)
    capfd.readouterr()
    fetch_model(REPO)
    assert capfd.readouterr() == ("", "")
    assert not are_progress_bars_disabled("huggingface_hub.http_get")
    fetch_model("owner/other", progress=True)
    out, err = capfd.readouterr()
    assert not out
    assert "Converting: 100%" in err


def test_a_real_repository_is_fetched_by_name():
    with ModelFile(fetch_model(SMOLLM)) as file:
        assert file.metadata["general.name"] == "SmolLM2-135M-Instruct"
        assert file.tensors["token_embd.weight"].type.name == "Q8_0"
