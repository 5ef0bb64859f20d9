import pytest

from llamaloom.ggml import devices
from llamaloom.ggml.library import Build
from llamaloom_backend_cpu.backend import CpuBackend

pytestmark = pytest.mark.skipif("avx2" not in devices._kernel_flags(), reason="needs AVX2")


def test_a_cpu_with_vector_instructions_gets_a_variant_that_uses_them():
    [device] = devices.load_devices(CpuBackend.native)
    assert {"AVX2", "FMA", "F16C", "LLAMAFILE", "REPACK"} <= set(device.features)
    assert "OPENMP" not in device.features


def test_registers_that_the_kernel_does_not_save_are_not_used(monkeypatch):
    monkeypatch.setattr(devices, "_kernel_flags", lambda: frozenset({"sse2"}))
    libraries = Build.read(CpuBackend.native).libraries
    variants = [library for name, library in libraries.items() if name.startswith("ggml-")]
    assert "AVX" not in devices.best_variant(variants).needs
