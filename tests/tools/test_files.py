"""Inspecting, editing, splitting and merging."""

import re

import gguf
import numpy as np
import pytest

from llamaloom import Engine, tools
from llamaloom.errors import InputError, ModelFileError
from tests.cli import llamaloom
from tests.convert.helpers import Converted
from tests.models import logits_of, rewritten
from tests.tools import as_json

UP = "blk.0.ffn_up.weight"


def test_a_description_is_what_the_gguf_library_reads(tiny_file):
    found, expected = as_json("inspect", tiny_file, "-c", 1024), Converted(tiny_file)
    assert found["metadata"] == {k: v for k, v in expected.keys.items() if "GGUF." not in k}
    assert [tuple(tensor.values()) for tensor in found["tensors"]] == [
        (name, list(tensor.data.shape), "F32", tensor.n_bytes)
        for name, tensor in expected.tensors.items()
    ]
    layers, heads, size, halves = 2, 2, 32, 2 * 2
    assert found["memory"]["context"] == pytest.approx(1024 * layers * heads * size * halves, 0.05)
    template = llamaloom("inspect", tiny_file, "--template").stdout
    assert template == expected.keys["tokenizer.chat_template"] + "\n"


def test_inspect_tells_the_chat_format(model, out):
    calls = "{% for c in m.tool_calls %}<use {{ c.function.name }}>{{ c.function.arguments|tojson}}"
    source = "{% for m in messages %}{{ m.content }}" + calls + "</use>{% endfor %}{% endfor %}"
    rewritten(model, out, keys={"tokenizer.chat_template": source})
    told = "Chat format: derived. Tool calls: <use @name>@arguments</use> Reasoning: none"
    assert told in llamaloom("inspect", out).stdout
    rewritten(model, broken := out.with_name("b.gguf"), keys={"tokenizer.chat_template": "{% if"})
    assert tools.inspect(broken).chat_format is None


def test_a_model_that_cannot_run_is_still_described(model, out):
    rewritten(model, out, keys={"general.architecture": "unheard", "a\x1b[2J": "\x1b[2J"})
    done = llamaloom("inspect", out, "--tensors")
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)
    assert re.search(rf"{UP} +256 x 256 +F16 +131,072", done.stdout)
    assert "unheard" in tools.inspect(out).cannot_run


@pytest.mark.parametrize(
    ("quant", "place", "finding"),
    [
        ("F16", 2 * 256 * 3, "1 NaN or infinite value, from row 3"),
        ("Q4_K_S", 144 * 9, "1 invalid Q4_K block, from row 9"),
    ],
)
def test_damage_is_found_by_a_check_and_on_loading(model, out, quant, place, finding):
    tools.quantize(model, out, quant)
    Engine(out, check_tensors=True).close()
    [tensor] = [t for t in gguf.GGUFReader(out, "r+").tensors if t.name == UP]
    tensor.data.view(np.uint8).ravel()[place : place + 2] = 0xFF
    assert tools.inspect(out, check_tensors=True).damage == {UP: finding}
    for command in ("inspect", out), ("run", "-m", out, "-p", "Hi"):
        done = llamaloom(*command, "--check-tensors")
        assert (done.returncode, finding in done.stdout + done.stderr) == (1, True)
    with pytest.raises(ModelFileError, match=finding):
        Engine(out, check_tensors=True)


def test_an_edit_changes_its_keys_and_nothing_else(tiny_file, tmp_path, out):
    source = rewritten(tiny_file, tmp_path / "aligned.gguf", alignment=256)
    (template := tmp_path / "t.jinja").write_bytes("{{ 'é' }}\r\nend".encode("utf-16"))
    flags = "--set", "llama.rope.freq_base=int:5", "--set", "mine=str:a=b:c"
    flags += "--remove", "general.name", "--chat-template-file", template
    assert as_json("inspect", source, *flags, "-o", out)["files"] == [str(out)]
    before, after = Converted(source), Converted(out)
    changes = {"llama.rope.freq_base": 5, "mine": "a=b:c"}
    changes["tokenizer.chat_template"] = "{{ 'é' }}\nend"
    assert after.keys | {"general.name": before.keys["general.name"]} == before.keys | changes
    assert all(after.fields[k].types == before.fields[k].types for k in after.keys if k != "mine")
    assert all(np.array_equal(before.values(name), after.values(name)) for name in before.tensors)


@pytest.mark.parametrize(
    ("values", "remove", "message"),
    [
        ({"llama.block_count": -1}, [], "cannot hold -1"),
        ({"general.alignment": 64}, [], "cannot be changed"),
        ({}, ["general.nam"], "Did you mean"),
    ],
)
def test_a_bad_edit_is_explained(tiny_file, out, values, remove, message):
    with pytest.raises(InputError, match=message):
        tools.edit_metadata(tiny_file, out, values, remove=remove)


@pytest.mark.parametrize(
    "flags",
    [("--split-max-tensors", 8), ("--split-max-size", "150K", "--no-tensor-first-split"), ()],
)
def test_shards_run_and_merge_to_the_same_bytes(tiny_file, out, flags):
    shards = as_json("split", *flags, tiny_file, out.with_name("part"))["files"]
    held = [[t.n_bytes for t in Converted(shard).tensors.values()] for shard in shards]
    if "150K" in flags:
        assert (held[0], max(map(sum, held)) <= 150_000) == ([], True)
    else:
        assert list(map(len, held)) == ([8, 8, 5] if flags else [21])
    np.testing.assert_array_equal(logits_of(shards[0], [5, 6]), logits_of(tiny_file, [5, 6]))
    as_json("split", "--merge", shards[-1], out, "--delete-splits")
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == tiny_file.read_bytes()


def test_a_merge_that_cannot_work_deletes_nothing(tiny_file, out):
    first, second, third = tools.split(tiny_file, out, split_max_tensors=8).files
    with pytest.raises(InputError, match="is an input"):
        tools.merge(first, third, delete_splits=True)
    second.unlink()
    done = llamaloom("split", "--merge", first, out, "--delete-splits")
    assert (done.returncode, second.name in done.stderr) == (1, True)
    assert sorted(out.parent.iterdir()) == [first, third]
