"""Each family's MTP layer, against llama.cpp."""

import pytest

from llamaloom.testing.reference import row_errors
from tests.architectures.families import CASES
from tests.architectures.llama_cpp_converter import their_file
from tests.architectures.mtp import MTP_CASES, our_drafts, with_mtp
from tests.engine.llama_cpp_drafts import their_drafts
from tests.models import random_tokens

PROMPT, FOLLOWING = random_tokens(40), random_tokens(3, seed=1)


@pytest.mark.peer
@pytest.mark.parametrize("name", MTP_CASES)
def test_drafts_are_llama_cpps_from_our_file_and_from_its_own(name, tmp_path):
    ours = with_mtp(name, tmp_path)
    expected = their_drafts(ours, PROMPT, FOLLOWING)
    theirs = their_file(tmp_path / "checkpoint", ours, settings=CASES[name].published, mtp=True)
    for path in ours, theirs:
        assert row_errors(our_drafts(path, PROMPT, FOLLOWING, mtp=True), expected).max() < 2e-3
