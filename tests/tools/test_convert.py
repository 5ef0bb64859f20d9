import shutil

import numpy as np
import pytest

from llamaloom import tools
from llamaloom.errors import ConversionError, InputError
from tests.checkpoints import save_checkpoint
from tests.cli import llamaloom
from tests.convert.helpers import Converted, edit_json
from tests.models import logits_of
from tests.tools import TEXT, as_json
from tests.tools.test_q2_0_and_fp8 import fp8_values

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "tiny")


@pytest.mark.parametrize(("dtype", "kind"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_by_default_no_bit_is_lost(tmp_path, dtype, kind):
    import torch

    model = save_checkpoint(tmp_path).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path)
    [path] = tools.convert(tmp_path).files
    assert path == tmp_path / f"{tmp_path.name}-{kind}.gguf"
    exact = model.state_dict()[UP].float().numpy()
    np.testing.assert_array_equal(Converted(path).values("blk.0.ffn_up.weight"), exact)


def save_fp8(folder, dtype, block, suffix):
    """It returns what torch makes of the stored weight."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    torch.manual_seed(0)
    scales = 0.001 + torch.rand(-(-96 // block[0]), -(-64 // block[1])) / 100
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:96, :64]
    tensors[UP] = (tensors[UP] / spread).clamp(-448, 448).to(getattr(torch, dtype))
    if suffix:
        tensors[UP + suffix] = scales.reshape(()) if scales.numel() == 1 else scales
    tensors[UP.replace("weight", "input_scale")] = torch.ones(1)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": block if "inv" in suffix else None}
    edit_json(folder / "config.json", quantization_config=settings)
    return (tensors[UP].float() * spread).numpy()


@pytest.mark.parametrize(
    ("dtype", "block", "suffix"),
    [
        ("float8_e4m3fn", (40, 48), "_scale_inv"),
        ("float8_e4m3fn", (1, 64), "_scale"),
        ("float8_e5m2", (96, 64), "_scale"),
    ],
)
def test_fp8_gives_torchs_values(folder, out, dtype, block, suffix):
    expected = save_fp8(folder, dtype, block, suffix)
    tools.convert(folder, out, "F32")
    np.testing.assert_array_equal(Converted(out).values("blk.0.ffn_up.weight"), expected)


def test_fp8_with_one_scale_keeps_its_bits(folder, out):
    expected = save_fp8(folder, "float8_e4m3fn", (96, 64), "_scale")
    tools.convert(folder, out, "F8_E4M3")
    np.testing.assert_array_equal(fp8_values(out)["blk.0.ffn_up.weight"], expected)


def test_fp8_without_its_scales_is_refused(folder, out):
    save_fp8(folder, "float8_e4m3fn", (1, 64), "")
    with pytest.raises(ConversionError, match=f"{UP} .* has no scales"):
        tools.convert(folder, out)


def test_going_straight_to_a_quantization_equals_two_steps(tmp_path, tiny_folder, tiny_file, out):
    matrix = tools.imatrix(tiny_file, text=TEXT, output=tmp_path / "m.gguf", n_ctx=64).path
    tools.convert(tiny_folder, out, "IQ4_NL", imatrix=matrix)
    tools.quantize(tiny_file, second := tmp_path / "second.gguf", "IQ4_NL", imatrix=matrix)
    a, b = Converted(out), Converted(second)
    assert (a.keys, a.types) == (b.keys, b.types)
    assert all(np.array_equal(a.values(name), b.values(name)) for name in a.tensors)


def test_the_scripts_flags_work(folder, tiny_file, out):
    (folder / "README.md").write_text("---\r\nlicense: mit\r\nlanguage:\r\n- no\r\n---\r\n")
    (keys := out.with_name("keys.json")).write_text('{"general.author": "Zoë"}', "utf-8-sig")
    flags = "--outtype", "f32", "--model-name", "Mine", "--metadata", keys
    name = out.with_name("m-{ftype}.gguf")
    files = as_json("convert", folder, "--outfile", name, *flags, "--split-max-tensors", 15)[
        "files"
    ]
    assert [path.rpartition("/")[2] for path in files] == [
        f"m-f32-0000{number}-of-00002.gguf" for number in (1, 2)
    ]
    expected = {"name": "Mine", "author": "Zoë", "license": "mit", "languages": ["no"]}
    assert {key: Converted(files[0]).keys[f"general.{key}"] for key in expected} == expected
    np.testing.assert_array_equal(logits_of(files[0], [5, 6]), logits_of(tiny_file, [5, 6]))


def test_a_vocabulary_needs_no_weights(folder, tiny_file, out):
    (folder / "model.safetensors").unlink()
    assert tools.convert(folder, out, vocab_only=True).tensors == []
    key = "tokenizer.ggml.tokens"
    assert Converted(out).keys[key] == Converted(tiny_file).keys[key]


def test_the_supported_classes_are_listed():
    assert "LlamaForCausalLM" in as_json("convert", "--print-supported-models")


def test_a_revision_of_a_folder_is_refused(folder):
    with pytest.raises(InputError, match="within a repository"):
        tools.convert(folder, revision="main")


def test_the_scripts_lists_of_records_become_numbered_keys(folder, out):
    (keys := out.with_name("keys.json")).write_text('{"general.base_models": [{"name": "a"}]}')
    as_json("convert", folder, "-o", out, "--metadata", keys)
    stored = Converted(out).keys
    assert (stored["general.base_model.count"], stored["general.base_model.0.name"]) == (1, "a")
    keys.write_text('{"a.b": {"c": 1}}')
    assert "'a.b' in" in llamaloom("convert", folder, "-o", out, "--metadata", keys).stderr
