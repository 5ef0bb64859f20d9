"""A draft head on the devices drafts as it does on the CPU."""

from llamaloom.testing.reference import row_errors
from tests.architectures.mtp import our_drafts, with_mtp
from tests.models import random_tokens


def test_mtp_drafts_as_on_the_cpu(target, tmp_path):
    path, texts = with_mtp("glm4", tmp_path), (random_tokens(40), random_tokens(3, seed=1))
    found = our_drafts(path, *texts, mtp=True, kernels=True, **target.options)
    assert row_errors(found, our_drafts(path, *texts, mtp=True, device="none")).max() < 0.02
