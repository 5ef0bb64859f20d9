"""Gemma 4's clipped layers, whose bounds are tensors."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom.errors import ModelFileError
from llamaloom.tools import convert
from tests.vision.encoding import distance, encoded, opened, tiny
from tests.vision.test_encoders import CLOSE, IMAGE, expected, rewritten

BOUNDS = "_min", "_max"


def test_infinite_bounds_are_as_none(tmp_path):
    folder = shutil.copytree(tiny("gemma4-e2b").folder, tmp_path / "c")
    tensors = load_file(path := folder / "model.safetensors")
    endless = {n: np.asarray(t * np.inf) for n, t in tensors.items() if n.endswith(BOUNDS)}
    save_file(tensors | endless, path)
    convert(folder, tmp_path / "m.gguf", "F32", mmproj=True)

    def unbounded(own):
        return {name: values for name, values in own.items() if not name.endswith(BOUNDS)}

    without = rewritten("gemma4-e2b", tmp_path / "n.gguf", change=unbounded)
    with opened(tmp_path / "m.gguf") as one, opened(without) as other:
        assert distance(found := encoded(one, IMAGE), encoded(other, IMAGE)) < CLOSE
    assert distance(found, expected("gemma4-e2b")) > 10 * CLOSE


@pytest.mark.parametrize(("bound", "cause"), [(np.nan, "one F32 number"), (99, "clamp")])
def test_a_damaged_bound_is_refused(bound, cause, tmp_path):
    damage = {"v.blk.0.attn_q.input_min": np.float32([bound])}
    path = rewritten("gemma4-e2b", tmp_path / "m", change=lambda tensors: tensors | damage)
    with pytest.raises(ModelFileError, match=cause), opened(path) as projector:
        projector.encode(IMAGE, 0)
