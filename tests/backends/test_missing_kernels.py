"""What each backend says that it has no kernel for, beside ggml's source."""

import re

import pytest

from llamaloom import nn
from llamaloom.ggml.types import TYPES
from llamaloom.hookspecs import Backend
from tests.buildkit.test_build_steps import ROOT


@pytest.fixture
def backend(monkeypatch):
    def find(name, class_name):
        monkeypatch.syspath_prepend(ROOT / "backends" / name / "src")
        module = f"llamaloom_backend_{name}" + (".backend" if name in ("cuda", "hip") else "")
        kind = getattr(__import__(module, fromlist=[class_name]), class_name)
        return kind.__new__(kind)  # Starting it would need a driver.

    return find


@pytest.fixture
def source(ggml_headers):
    return lambda path: (ggml_headers.parent / "src" / path).read_text()


def numbers(pattern, text):
    return {int(number) for number in re.findall(pattern, text)}


def delta_heads(backend):
    return {size for size in range(1, 513) if not backend.lacks(nn.DeltaRule(1, 1, size))}


@pytest.mark.parametrize("name", [("cuda", "CudaBackend"), ("hip", "HipBackend")], ids="-".join)
def test_cuda_and_hip_run_the_sizes_that_their_kernels_are_compiled_for(backend, source, name):
    one = backend(*name)
    sizes = {size for size in range(2, 65) if not one.lacks(nn.Convolution(128, size))}
    assert sizes == numbers(r"case (\d+):", source("ggml-cuda/ssm-conv.cu"))
    assert delta_heads(one) == numbers(r"case (\d+):", source("ggml-cuda/gated_delta_net.cu"))


def test_metal_has_a_delta_rule_for_some_multiples_of_32(backend, source):
    text = source("ggml-metal/kernels/gated_delta_net.metal")
    sizes = {32 * n for n in numbers(r'"kernel_gated_delta_net_f32_(\d+)"', text)}
    assert delta_heads(backend("metal", "MetalBackend")) == sizes


def test_sycl_claims_all_but_the_ternary_types_and_multiplies_those_it_converts(backend, source):
    sycl = backend("sycl", "SyclBackend")
    converted = set(re.findall(r"case GGML_TYPE_(\w+):", source("ggml-sycl/convert.cpp")))
    claimed = {kind.name for kind in TYPES.values() if kind.holds_weights} - {"TQ1_0", "TQ2_0"}
    assert set(sycl.missing_types) == claimed - converted
    assert delta_heads(sycl) == numbers(r"case (\d+):", source("ggml-sycl/gated_delta_net.cpp"))


def test_backends_that_keep_state_in_tensors_do_without_it_on_workers(backend, source):
    assert "tensor->extra != nullptr" in source("ggml-rpc/ggml-rpc.cpp")
    assert "tensor->extra = extra" in source("ggml-opencl/ggml-opencl.cpp")
    assert not backend("opencl", "OpenClBackend").runs_on_workers
    text = source("ggml-sycl/ggml-sycl.cpp")
    start = text.index("ggml_backend_sycl_buffer_init_tensor(ggml_backend_buffer_t")
    [switch] = re.findall(r"if \((g_\w+)", text[start : text.index("tensor->extra", start)])
    [variable] = re.findall(switch + r' = ggml_sycl_get_env\("(\w+)"', text)
    assert backend("sycl", "SyclBackend").worker_environment == {variable: "0"}


def test_other_backends_are_taken_at_their_word():
    assert not any(map(Backend().lacks, (nn.Convolution(8, 6), nn.DeltaRule(1, 1, 7))))
