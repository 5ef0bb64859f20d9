import os
import shutil
from pathlib import Path

import pytest

from llamaloom.errors import ConversionError, InputError, ModelFileError
from llamaloom.hub import fetch_model, local_model
from llamaloom.modelfile import ModelFile
from tests.hub.helpers import SLOW_IMPORTS, child_result, gguf_repo, key, start_child


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "my model")


def test_what_is_not_a_folder_is_returned_as_it_is(tmp_path):
    (tmp_path / "m.gguf").touch()
    for path in (tmp_path / "m.gguf", "absent.gguf", "absent:Q8_0", f"{tmp_path}/m.gguf:F16"):
        assert local_model(path) == Path(path)


def test_a_folder_is_converted_once_and_left_alone(folder, cache, conversions):
    before = sorted(folder.rglob("*"))
    path = local_model(folder)
    assert path.parent == cache / "models"
    assert (key(path, "general.name"), key(path, "general.file_type")) == ("my model", 7)
    assert local_model(f"{folder}/:q8_0") == fetch_model(str(folder)) == path
    assert key(local_model(f"{folder}:f16"), "general.file_type") == 1
    assert conversions == ["Q8_0", "F16"]
    assert sorted(folder.rglob("*")) == before


def test_a_changed_folder_is_converted_again(folder, cache, conversions):
    local_model(folder)
    (folder / "notes.txt").write_text("not part of the model")
    local_model(folder)
    assert len(conversions) == 1
    os.utime(folder / "model.safetensors", (1, 1))
    local_model(folder)
    assert len(conversions) == 2
    (folder / "chat_template.jinja").write_text("new")
    path = local_model(folder)
    assert key(path, "tokenizer.chat_template") == "new"
    assert list((cache / "models").iterdir()) == [path]


def test_a_colon_may_be_part_of_a_folders_name(folder):
    renamed = folder.rename(folder.with_name("run:2"))
    assert key(local_model(renamed), "general.name") == "run:2"


def test_processes_that_start_together_share_one_whole_file(folder, cache):
    children = [start_child(f"local_model({str(folder)!r})") for _ in range(2)]
    (first, _), (second, _) = map(child_result, children)
    assert list((cache / "models").iterdir()) == [first] == [second]
    with ModelFile(first) as file:
        assert len(file.tensors) == 21
    path, modules = child_result(start_child(f"local_model({str(folder)!r})"))
    assert (path, modules & SLOW_IMPORTS) == (first, set())


def test_a_folder_of_gguf_files_needs_a_choice(tmp_path):
    for name, data in gguf_repo("m-F16.gguf", "m-Q8_0.gguf").items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelFileError, match=r"m-F16\.gguf, m-Q8_0\.gguf\. Pass the path of one"):
        local_model(tmp_path)
    assert fetch_model(f"{tmp_path}:f16") == tmp_path / "m-F16.gguf"


def test_a_folder_that_cannot_be_converted_is_explained(folder):
    with pytest.raises(InputError, match="'Q3_X'"):
        local_model(f"{folder}:Q3_X")
    (folder / "config.json").unlink()
    with pytest.raises(ConversionError, match=r"no config\.json"):
        local_model(folder)
