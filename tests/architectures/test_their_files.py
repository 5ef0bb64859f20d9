"""Files from llama.cpp's own converter, which are what users download."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom import Engine
from llamaloom.testing.reference import row_errors
from tests.architectures.families import CASES, prepared
from tests.architectures.llama_cpp_converter import their_file
from tests.models import first_logits, random_tokens

TOKENS = random_tokens(80)


def exact_rows(path):
    """With an F32 KV cache, so that rounding chooses no expert."""
    options = {"cache_type_k": "f32", "cache_type_v": "f32", "kernels": False, "flash_attn": False}
    with Engine(path, n_ctx=256, **options) as engine:
        if engine._model.runner.plan.model.is_encoder_decoder:
            return first_logits(engine, TOKENS)[None]
        name = "logits" if "logits" in engine.intermediate_names else "embeddings"
        return engine.intermediates(TOKENS, name)[name]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.unconverted])
def test_its_file_gives_the_results_of_ours(name, tmp_path):
    case, (_, ours) = CASES[name], prepared(name, tmp_path)
    if case.transposed:
        tensors = load_file(path := tmp_path / "checkpoint/model.safetensors")
        swapped = {n: v.swapaxes(-1, -2).copy() for n, v in tensors.items() if case.transposed in n}
        save_file(tensors | swapped, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    theirs = their_file(tmp_path / "checkpoint", ours, settings=case.published)
    error = np.max(row_errors(exact_rows(theirs), exact_rows(ours)))
    assert error < 0.001
