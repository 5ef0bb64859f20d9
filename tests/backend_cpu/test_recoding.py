import platform

import numpy as np
import pytest

from llamaloom.ggml.types import F16, F32, TYPES_BY_NAME, dequantize, quantize, tame
from llamaloom_backend_cpu.library import Library
from llamaloom_backend_cpu.recoding import recode


def test_every_half_decodes_as_in_ggml(library_path):
    data = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    values = recode(Library(library_path), data, F16, F32, None).view(np.float32)
    np.testing.assert_array_equal(values, dequantize(data, F16))


@pytest.mark.parametrize("name", ["F16", "Q8_0"])
def test_encoding_gives_ggmls_bytes(library_path, name):
    random, kind = np.random.default_rng(0), TYPES_BY_NAME[name]
    normal = random.standard_normal((4000, 32)) * 10.0 ** random.uniform(-30, 4, (4000, 1))
    ties = np.float32(random.integers(-253, 254, (500, 32)) / 2)
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    near[:, 0] = 127
    values = np.float32(np.concatenate([normal, near, np.zeros((1, 32))])).ravel()
    data = recode(Library(library_path), values.view(np.uint8), F32, kind, None)
    np.testing.assert_array_equal(data, quantize(values, kind))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere ggml fuses multiply-adds")
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K"])
def test_the_search_for_scales_gives_ggmls_bytes(library_path, name, guided):
    random, kind = np.random.default_rng(0), TYPES_BY_NAME[name]
    normal = random.standard_normal((99, 768))
    nearly_flat = normal * 10.0 ** random.uniform(-9, -1, (99, 1))
    rows = [
        *(normal * 10.0 ** random.uniform(-42, 4, (99, 1)), random.standard_t(2, (99, 768))),
        *(abs(normal), -abs(normal), nearly_flat + 1, nearly_flat - 1, np.round(normal * 3)),
        normal * np.repeat(10.0 ** random.uniform(-20, 2, (99, 48)), 16, axis=1),
        normal * np.repeat(random.random((99, 24)) < 0.5, 32, axis=1),
        normal * (random.random((99, 768)) < 0.03),
        np.outer([0, 1, -1], np.ones(768)),
    ]
    values = np.float32(np.concatenate(rows))
    importance = np.float32(random.lognormal(0, 3, 768) * (random.random(768) < 0.9))
    importance, tamed = (importance, tame(importance)) if guided else (None, None)
    data = recode(Library(library_path), values.ravel().view(np.uint8), F32, kind, tamed)
    np.testing.assert_array_equal(data, quantize(values, kind, importance).ravel())


def test_other_types_and_odd_counts_are_declined(library_path):
    library = Library(library_path)
    assert recode(library, np.zeros(128, np.uint8), F32, TYPES_BY_NAME["Q4_0"], None) is None
    assert recode(library, np.zeros(132, np.uint8), F32, F16, None) is None
