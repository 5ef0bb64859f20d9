"""A conversion is made again when any file that it read changes, or when the converter has."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from llamaloom import Engine, tools
from llamaloom.cli import main
from llamaloom.convert.hf import checkpoint as converter
from llamaloom.convert.hf import files
from llamaloom.errors import ConversionError, LlamaloomError, LlamaloomWarning
from llamaloom.hub import fetch_model, local_model
from tests.api.test_embedding import save_modules
from tests.architectures.mtp import with_mtp
from tests.checkpoints import save_bert, save_checkpoint
from tests.hub.helpers import REPO, key

TOP_K = "general.sampling.top_k"
LENGTH = "general.sentence_transformers.max_seq_length"
SAMPLING = {"generation_config.json": b'{"top_k": 7}'}


@pytest.fixture
def as_version_1(monkeypatch, cache):
    """Runs a function with the converter as it was: fewer files, fewer keys, no version."""

    def run(fetch):
        def settings_files(*arguments, usual=files.settings_files):
            return [name for name in usual(*arguments) if "sentence_" not in name]

        with monkeypatch.context() as patch:
            patch.setattr(converter, "generation_metadata", lambda *_: {})
            patch.setattr(converter, "embedding_metadata", lambda *_: {})
            patch.setattr(files, "settings_files", settings_files)
            fetched = fetch()
        for path in (cache / "records").glob("*.json"):
            record = json.loads(path.read_text())
            if record["source"]:
                del record["source"]["converter"]
                path.write_text(json.dumps(record))
        return fetched

    return run


def save_with_dense(folder):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_checkpoint(base := folder.with_name("base"), "gemma3_text").model.save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"use_bidirectional_attention": True}))
    dense = modules.Dense(64, 32, bias=False, activation_function=torch.nn.Identity())
    whole = SentenceTransformer(
        modules=[modules.Transformer(str(base)), modules.Pooling(64), dense]
    )
    whole.save(str(folder), create_model_card=False)
    (folder / "README.md").write_text("# A model")


def test_a_change_to_any_file_that_was_read_is_noticed(tmp_path, monkeypatch, conversions):
    save_with_dense(folder := tmp_path / "model")
    opened, usual = set(), io.open

    def noting(file, *arguments, **options):
        opened.add(str(file))
        return usual(file, *arguments, **options)

    with monkeypatch.context() as patch:
        for name in "io.open", "builtins.open", "pathlib.Path.open":
            patch.setattr(name, noting)
        local_model(folder)
    read = [path for path in folder.rglob("*") if str(path) in opened]
    assert {folder / "2_Dense" / "model.safetensors", folder / "README.md"} < {*read}
    for count, path in enumerate(read, 2):
        os.utime(path, (1, 1))
        local_model(folder)
        assert len(conversions) == count, path


def test_an_old_conversions_states_load_after_it_is_made_again(tmp_path, as_version_1, monkeypatch):
    """The first converter wrote no MTP layer, and a state names its model's every tensor."""
    whole, folder = with_mtp("qwen35", tmp_path), tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr(converter, "with_mtp", lambda family, plain, *_: (family, plain))
        with Engine(as_version_1(lambda: local_model(folder))) as engine:
            state = engine.save_state([5, 6, 7])
    with Engine(local_model(folder)) as engine:
        assert engine.load_state(state) == [5, 6, 7]
    assert main(["convert", str(folder), "--no-mtp", "-o", str(bare := tmp_path / "b.gguf")]) == 0
    assert [b".nextn." in path.read_bytes() for path in (whole, bare)] == [True, False]


def test_a_folders_old_conversion_is_made_again_or_else_serves(
    tiny_folder, tmp_path, as_version_1, monkeypatch
):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 7}')
    path = as_version_1(lambda: local_model(folder))

    def refuse(*_, **__):
        raise ConversionError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(converter, "convert_checkpoint", refuse)
        with pytest.warns(LlamaloomWarning, match="The disk is full"):
            assert local_model(folder) == path
        os.utime(folder / "model.safetensors", (1, 1))
        with pytest.raises(ConversionError):
            local_model(folder)
    assert key(local_model(folder), TOP_K) == 7


def test_a_repositorys_old_conversion_is_made_again_with_no_request(
    hub, checkpoint, as_version_1, conversions
):
    hub.publish(REPO, checkpoint | SAMPLING)
    path, _ = as_version_1(lambda: (fetch_model(REPO), fetch_model(f"{REPO}:Q8_0")))
    hub.publish(REPO, checkpoint)
    hub.requests.clear()
    assert fetch_model(REPO) == fetch_model(f"{REPO}:Q8_0") == fetch_model(REPO) == path
    assert (key(path, TOP_K), len(conversions), hub.requests) == (7, 2, [])


@pytest.mark.parametrize("removed", ["config.json", "model.safetensors"])
def test_without_its_checkpoint_an_old_conversion_serves(
    hub, checkpoint, as_version_1, conversions, tmp_path, removed
):
    hub.publish(REPO, checkpoint | SAMPLING)
    path = as_version_1(lambda: fetch_model(REPO))
    next((tmp_path / "downloads").rglob(removed)).unlink()
    hub.requests.clear()
    assert (fetch_model(REPO), len(conversions), hub.requests) == (path, 1, [])


@pytest.fixture
def old_encoder(hub, as_version_1, tmp_path):
    """The conversion of a sentence-transformers repository whose settings were not downloaded."""
    save_bert(folder := tmp_path / "model")
    save_modules(folder, module={"max_seq_length": 11})
    paths = filter(Path.is_file, folder.rglob("*"))
    published = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    hub.publish(REPO, {"config_sentence_transformers.json": b"{}"} | published)
    path = as_version_1(lambda: fetch_model(REPO))
    hub.requests.clear()
    hub.downloads.clear()
    return path


def test_missing_settings_are_downloaded_once_from_the_recorded_commit(hub, old_encoder, tmp_path):
    from sentence_transformers import SentenceTransformer

    hub.publish(REPO, {"sentence_bert_config.json": b'{"max_seq_length": 5}'})
    assert fetch_model(REPO) == old_encoder
    assert {*hub.downloads} == {"config_sentence_transformers.json", "sentence_bert_config.json"}
    hub.requests.clear()
    assert (fetch_model(REPO), hub.requests) == (old_encoder, [])
    assert key(old_encoder, LENGTH) == SentenceTransformer(str(tmp_path / "model")).max_seq_length


@pytest.mark.parametrize("failing", ["listing", "sentence_bert_config.json"])
def test_after_a_failed_download_the_old_file_serves_for_a_day(hub, old_encoder, cache, failing):
    hub.faults[failing] = 403
    for _ in range(2):
        hub.requests.clear()
        with pytest.warns(LlamaloomWarning, match="--revision main"):
            assert fetch_model(REPO) == old_encoder
    assert hub.requests == []
    hub.faults.clear()
    os.utime(next((cache / "unreachable").rglob("*.json")), (1, 1))
    assert key(fetch_model(REPO), LENGTH) == 11


def test_offline_missing_settings_are_not_taken_to_be_absent(hub, old_encoder, tmp_path):
    with pytest.warns(LlamaloomWarning, match="Offline"):
        assert fetch_model(REPO, offline=True) == old_encoder
    fetch_model(f"{REPO}:F16", offline=True)
    with pytest.raises(LlamaloomError, match="offline"):
        tools.convert(REPO, tmp_path / "m.gguf", offline=True)
    assert hub.requests == []
    assert key(fetch_model(REPO, revision="main"), LENGTH) == 11
    assert key(fetch_model(f"{REPO}:F16"), LENGTH) == 11
