import numpy as np
import pytest

from llamaloom.ggml.types import F16, F32, TYPES_BY_NAME, dequantize, quantize
from llamaloom_backend_cpu.library import Library
from llamaloom_backend_cpu.recoding import recode


def test_every_half_decodes_as_in_ggml(library_path):
    data = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    values = recode(Library(library_path), data, F16, F32).view(np.float32)
    np.testing.assert_array_equal(values, dequantize(data, F16))


@pytest.mark.parametrize("name", ["F16", "Q8_0"])
def test_encoding_gives_ggmls_bytes(library_path, name):
    random, kind = np.random.default_rng(0), TYPES_BY_NAME[name]
    normal = random.standard_normal((4000, 32)) * 10.0 ** random.uniform(-30, 4, (4000, 1))
    ties = np.float32(random.integers(-253, 254, (500, 32)) / 2)
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    near[:, 0] = 127
    values = np.float32(np.concatenate([normal, near, np.zeros((1, 32))])).ravel()
    data = recode(Library(library_path), values.view(np.uint8), F32, kind)
    np.testing.assert_array_equal(data, quantize(values, kind))


def test_other_types_and_odd_counts_are_declined(library_path):
    library = Library(library_path)
    assert recode(library, np.zeros(128, np.uint8), F32, TYPES_BY_NAME["Q4_0"]) is None
    assert recode(library, np.zeros(132, np.uint8), F32, F16) is None
