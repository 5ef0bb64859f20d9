import errno
import json
import os
import signal
import subprocess
import sys

import importlib_metadata
import numpy as np
import pytest

from llamaloom.convert.hf.checkpoint import convert_checkpoint
from llamaloom.errors import ConversionError, InputError, ModelNotFoundError
from llamaloom.hookspecs import Spec, hookimpl
from llamaloom.plugins import GROUP, Plugins
from tests.checkpoints import save_checkpoint
from tests.convert.helpers import edit_json, edit_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refusal(output):
    """The message with which a conversion fails, having left no file."""

    def refusal(folder, kind=ConversionError, **options):
        with pytest.raises(kind) as caught:
            convert_checkpoint(folder, output, **options)
        assert not list(output.parent.iterdir())
        return str(caught.value)

    return refusal


def test_all_wrong_tensors_are_reported_together(folder, refusal):
    def edit(tensors):
        del tensors["model.norm.weight"], tensors["lm_head.weight"]
        tensors[UP] = tensors[UP][:5]
        tensors["model.layers.0.mlp.up_proj.weight"] = np.zeros((96, 64), np.int8)
        tensors["model.layers.0.extra.weight"] = np.zeros(3, np.float32)

    edit_tensors(folder, edit)
    message = refusal(folder)
    assert str(folder) in message
    assert "2 missing: model.norm.weight; lm_head.weight" in message
    assert f"{UP} has the shape (5, 64), not (96, 64)" in message
    assert "model.layers.0.mlp.up_proj.weight is I8" in message
    assert "1 not used: model.layers.0.extra.weight" in message


@pytest.mark.parametrize(
    ("value", "quant", "cause"),
    [
        (np.nan, "F32", "NaN or infinite"),
        (-np.inf, "Q8_0", "NaN or infinite"),
        (7e4, "F16", "Choose BF16 or F32"),
        (-1e9, "Q4_0", "Choose BF16 or F32"),
    ],
)
def test_unstorable_values_name_their_tensor(folder, refusal, value, quant, cause):
    edit_tensors(folder, lambda tensors: tensors[UP].put(100, value))
    message = refusal(folder, quant=quant)
    assert UP in message
    assert cause in message


def test_rotated_weights_are_refused(folder, refusal):
    (folder / "hadamard_packing.json").write_text('{"kind": "hadamard-weight-fold"}')
    assert "hadamard_packing.json says that the weights" in refusal(folder)


def test_a_gemma_that_looks_both_ways_is_not_made_causal(tmp_path, refusal):
    save_checkpoint(tmp_path / "gemma", "gemma2", use_bidirectional_attention=True)
    assert "use_bidirectional_attention True is not supported" in refusal(tmp_path / "gemma")


def test_f32_takes_what_f16_cannot(folder, convert):
    edit_tensors(folder, lambda tensors: tensors[UP].put(100, 7e4))
    assert convert(folder).values("blk.1.ffn_up.weight").max() == 7e4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["OddForCausalLM"]}, "OddForCausalLM, which no installed plugin"),
        ({"architectures": None}, "does not say which family"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized (awq)"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"rope_scaling": "yarn"}, "malformed"),
    ],
)
def test_an_unusable_config_is_explained(folder, refusal, changes, cause):
    edit_json(folder / "config.json", **changes)
    message = refusal(folder)
    assert "config.json" in message
    assert cause in message


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda data: data[:40], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"\x80\x81", "malformed"),
        ("tokenizer.json", lambda data: b"", "not valid JSON"),
        ("tokenizer.json", lambda data: b'{"model": 3}', "malformed"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/", "Git LFS pointer"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "web page"),
        ("model.safetensors", lambda data: b"PK\x03\x04" * 9, "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"[64]", b"[65]", 1), "has 256 bytes"),
        ("model.safetensors", lambda data: data.replace(b"[64]", b"[-4]", 1), "whole numbers"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"shope", 1), "'shape'"),
    ],
)
def test_a_damaged_file_is_named(folder, refusal, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    message = refusal(folder)
    assert str(folder / file) in message
    assert cause in message


def test_absent_files_are_explained(folder, refusal):
    assert "is not a folder" in refusal(folder / "nowhere", ModelNotFoundError)
    (folder / "tokenizer.json").unlink()
    assert "tokenizer.json nor tokenizer.model" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "no model.safetensors" in refusal(folder, ModelNotFoundError)
    (folder / "pytorch_model.bin").touch()
    assert "only as PyTorch pickles" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)
    (folder / "adapter_config.json").touch()
    assert "LoRA adapter" in refusal(folder)


def test_a_missing_shard_is_named(tmp_path, refusal):
    save_checkpoint(tmp_path, max_shard_size="100KB")
    index = tmp_path / "model.safetensors.index.json"
    shard = json.loads(index.read_text())["weight_map"][UP]
    (tmp_path / shard).unlink()
    assert shard in refusal(tmp_path, ModelNotFoundError)
    index.unlink()
    assert shard in refusal(tmp_path, ModelNotFoundError)


def test_an_unknown_quantization_lists_the_known(folder, refusal):
    assert "F32, F16, BF16, Q8_0, Q6_K" in refusal(folder, InputError, quant="Q3_X")


def test_the_checkpoint_is_not_written_over(folder):
    before = (folder / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="is an input"):
        convert_checkpoint(folder, folder / "model.safetensors")
    assert (folder / "model.safetensors").read_bytes() == before


@hookimpl
def llamaloom_architectures():
    """This module is also a plugin, whose one architecture cannot be imported."""
    return [Spec("a-broken-one", "no_such_module:Model")]


def test_a_broken_architecture_does_not_stop_the_others(folder, convert, output, refusal):
    broken = importlib_metadata.EntryPoint("broken", __name__, GROUP)
    plugins = Plugins([broken, *importlib_metadata.entry_points(group=GROUP)])
    assert convert(folder, plugins=plugins).keys["general.architecture"] == "llama"
    output.unlink()
    edit_json(folder / "config.json", architectures=["OddForCausalLM"])
    assert "'a-broken-one'" in refusal(folder, plugins=plugins)


def test_ctrl_c_leaves_the_old_file_and_nothing_else(folder, output, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    output.write_bytes(b"GGUF old")
    monkeypatch.setattr("llamaloom.convert.gguf.tensors.encode_rows", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(folder, output)
    assert [(path, path.read_bytes()) for path in output.parent.iterdir()] == [
        (output, b"GGUF old")
    ]


def test_a_full_disk_is_explained(folder, refusal, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "no room on the disk" in refusal(folder)


def convert_in_child(folder, output, setup, **options):
    script = (
        "import os, resource, sys; from llamaloom.convert.hf.checkpoint import convert_checkpoint\n"
        f"{setup}\nconvert_checkpoint(*sys.argv[1:])"
    )
    return subprocess.Popen([sys.executable, "-c", script, folder, output], text=True, **options)


@pytest.mark.parametrize("limit", [1000, 50_000])
def test_a_write_that_fails_in_the_header_or_the_data_leaves_nothing(folder, output, limit):
    setup = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    _, errors = convert_in_child(folder, output, setup, stderr=subprocess.PIPE).communicate()
    assert "no room on the disk" in errors.splitlines()[-1]
    assert not list(output.parent.iterdir())


def test_a_leftover_is_removed_only_once_its_writer_is_dead(folder, output):
    pause = "os.fsync = lambda _: (print(flush=True), sys.stdin.read())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with convert_in_child(folder, output.with_name("other.gguf"), pause, **pipes) as child:
        child.stdout.readline()
        (partial,) = output.parent.iterdir()
        assert partial.suffix != ".gguf"
        convert_checkpoint(folder, output)
        assert partial.exists()
        child.kill()
        assert child.wait() == -signal.SIGKILL
    convert_checkpoint(folder, output)
    assert list(output.parent.iterdir()) == [output]


def test_an_unwritable_output_is_explained(folder):
    with pytest.raises(ConversionError, match=r"model\.gguf cannot be written"):
        convert_checkpoint(folder, folder / "config.json" / "model.gguf")
