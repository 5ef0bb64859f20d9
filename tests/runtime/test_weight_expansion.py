"""Grid-quantized weights are expanded only where memory is ample."""

import pytest

from benchmarks.random_models import write_random_model
from tests.runtime.test_scheduler import planned

pytestmark = pytest.mark.usefixtures("own_products")
SIZES = {"layers": 2, "width": 512, "hidden_width": 1024, "heads": 8, "kv_heads": 8}


@pytest.fixture(scope="module")
def iq2_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("iq2") / "model.gguf"
    settings = SIZES | {"vocab_size": 64, "context_length": 512, "epsilon": 1e-5}
    write_random_model(path, "llama", settings, "IQ2_XXS", holes=True)
    return path


def weight_bytes(path, free, **options):
    plan = planned(path, [], host={"free": free}, **options)
    return plan.usage()[plan.cpu].weights


def test_by_default_they_take_at_most_half_of_the_free_memory(iq2_file):
    compact = weight_bytes(iq2_file, 1 << 34, expand_weights=False)
    expanded = weight_bytes(iq2_file, 1 << 34)
    assert compact <= iq2_file.stat().st_size < expanded < 1.6 * compact
    assert weight_bytes(iq2_file, 2 * expanded) == expanded
    assert weight_bytes(iq2_file, 2 * expanded - 2) == compact
    assert weight_bytes(iq2_file, None) == compact
    assert weight_bytes(iq2_file, expanded, expand_weights=True) == expanded


def test_the_option_says_when_there_is_nothing_to_expand(iq2_file, small_file):
    for path, repack, warns in (iq2_file, True, 0), (iq2_file, False, 1), (small_file, True, 1):
        notes = planned(path, [], expand_weights=True, repack=repack).notes
        assert sum("--expand-weights" in warning for warning in notes.warnings) == warns
