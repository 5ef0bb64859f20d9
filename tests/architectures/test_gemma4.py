"""Gemma 4's files with fused QKV, in which some layers have no values, or no KV cache."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom.modelfile import ModelFile
from llamaloom.testing.reference import row_errors
from tests.architectures.families import prepared
from tests.architectures.llama_cpp_converter import their_file
from tests.architectures.test_their_files import exact_rows


@pytest.mark.parametrize(("name", "fused"), [("gemma4", 4), ("gemma4 with experts", 1)])
def test_fused_qkv_changes_nothing(name, fused, tmp_path):
    _, ours = prepared(name, tmp_path)
    tensors = load_file(path := tmp_path / "checkpoint/model.safetensors")
    # Published checkpoints have keys and values in the layers that share a KV cache too.
    for layer in range(2, fused):
        for part in "kv":
            own = f"model.layers.{{}}.self_attn.{part}_proj.weight"
            tensors[own.format(layer)] = -tensors[own.format(layer - 2)]
    save_file(tensors, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    theirs = their_file(tmp_path / "checkpoint", ours, fuse_qkv=True)
    with ModelFile(theirs) as file:
        assert sum("attn_qkv" in tensor for tensor in file.tensors) == fused
    assert np.max(row_errors(exact_rows(theirs), exact_rows(ours))) < 0.001
