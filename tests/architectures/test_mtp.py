"""Each family's MTP layer, against llama.cpp."""

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.testing.reference import row_errors
from tests.adapters import read_tensors
from tests.architectures.families import CASES
from tests.architectures.llama_cpp_converter import their_file
from tests.architectures.mtp import MTP_CASES, our_drafts, with_mtp
from tests.engine.llama_cpp_drafts import their_drafts
from tests.engine.test_drafting import GREEDY, eager  # noqa: F401
from tests.models import random_tokens, rewritten

PROMPT, FOLLOWING = random_tokens(40), random_tokens(3, seed=1)


def fused(path):
    tensors = read_tensors(path)
    layer = next(name for name in tensors if ".nextn." in name).partition("nextn.")[0]
    parts = [f"{layer}attn_{part}.weight" for part in "qkv"]
    whole = {f"{layer}attn_qkv.weight": np.concatenate([tensors[name] for name in parts])}
    return rewritten(path, path.with_name("fused.gguf"), tensors=dict.fromkeys(parts) | whole)


@pytest.mark.peer
@pytest.mark.parametrize("name", [name for name, case in MTP_CASES.items() if case.peer])
def test_drafts_are_llama_cpps_from_our_file_and_from_its_own(name, tmp_path):
    ours = with_mtp(name, tmp_path)
    case = MTP_CASES[name]
    expected = their_drafts(fused(ours) if case.fused else ours, PROMPT, FOLLOWING)
    paths, published = [ours], CASES[name].published
    if case.exported:
        paths.append(their_file(tmp_path / "checkpoint", ours, settings=published, mtp=True))
    for path in paths:
        assert row_errors(our_drafts(path, PROMPT, FOLLOWING, mtp=True), expected).max() < 2e-3


@pytest.mark.usefixtures("eager", "own_products")
@pytest.mark.parametrize("name", MTP_CASES)
def test_it_drafts_by_default_and_changes_no_answer(name, tmp_path):
    path, options = with_mtp(name, tmp_path), GREEDY | {"max_tokens": 8, "logprobs": 1}
    with Engine(path, mtp=False, lookup=False) as plain, Engine(path, lookup=False) as engine:
        expected, found = (one.generate(PROMPT, **options) for one in (plain, engine))
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert found.usage.drafted_tokens
