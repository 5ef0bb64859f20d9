import dataclasses
import functools
import os
from pathlib import Path

import pytest

from benchmarks.random_models import Sizes, write_random_llama
from llamaloom.ggml.devices import load_devices
from llamaloom.hub import fetch_model
from llamaloom_backend_cpu.backend import CpuBackend
from llamaloom_buildkit.source import find_source
from llamaloom_buildkit.support import cache_folder
from tests.checkpoints import save_checkpoint, save_hybrid
from tests.models import converted, loaded
from tests.workers import RUNNING, worker

pytest_plugins = ["llamaloom.testing.fixtures"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = Sizes(layers=4, width=256, hidden=512, heads=4, kv_heads=2, vocabulary=512, gain=1.2)
"""Its heads have 64 values, which every GPU's flash attention takes."""
SLOW = (
    *("chat/test_arguments.py::test_whatever", "chat/test_many_tools.py"),
    *("architectures/test_engine_features.py", "architectures/test_published_sizes.py"),
    *("architectures/test_draft_models.py", "architectures/test_mtp.py"),
    *("architectures/test_their_files.py", "chat/test_derived_formats.py"),
    "chat/test_lenient_reading.py::test_every_format",
    "llama_cpp_/test_server.py::test_it_serves",
    *("cli/test_chat_session.py", "cli/test_run.py", "conformance/test_memory.py"),
    *(
        "hub/test_optional_encoders.py",
        "pipeline/test_resuming.py",
        "pipeline/test_reuse.py",
        "pipeline/test_steps.py",
        "remote/test_rpc.py",
    ),
    *(
        "server/test_cache_dir.py",
        "server/test_cached_models.py",
        "server/test_keep_alive.py",
        "server/test_mcp.py",
        "server/test_ollama_cache.py",
        "server/test_openapi.py",
        "server/test_page",
        "server/test_sharing.py",
        "server/test_starting.py",
        "server/test_tei_and_cohere.py",
    ),
    *("test_example_plugin.py", "test_plugins.py", "tools/test_commands.py"),
    *("test_toolbox_plugin.py", "memory/test_agent_chats.py"),
    *("architectures/test_gemma4.py", "vision/test_their_files.py"),
)
"""Starts of paths. These spend their time in other processes, and are two fifths of the whole."""


def pytest_configure():
    """Processes that share the cores would spend most of their time spinning at barriers."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.update(LLAMALOOM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")


def pytest_addoption(parser):
    parser.addoption("--device", help="devices for tests/conformance, in place of two RPC workers")
    parser.addoption("--if-present", action="store_true", help="skip if they are not there")
    parser.addoption("--models", type=Path, help="keep the tiny models of tests/conformance here")
    parser.addoption("--part", choices=("quick", "slow"), help="leave out SLOW, or all else")


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("--part"):
        slow = tuple(f"tests/{start}" for start in SLOW)
        items[:] = [item for item in items if item.nodeid.startswith(slow) == (part == "slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("an RPC worker's log", one.log[-2000:]) for one in RUNNING]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of converted models. They share its builds."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "build").symlink_to(cache_folder())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMALOOM_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def ggml_headers():
    return find_source().tree / "include"


@pytest.fixture(scope="session")
def library_path():
    """The backend's own kernels. A test that needs them is skipped on a CPU that has none."""
    [device] = load_devices(CpuBackend.native)
    if not (kernels := CpuBackend().attention(device.features)):
        pytest.skip("there are no kernels for this CPU")
    return next(CpuBackend.native.glob(f"*kernels-{kernels.name}.*"))


@pytest.fixture(scope="session")
def corpus():
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip(f"the public test files are not at {folder}")
    return folder


@pytest.fixture(scope="session")
def smollm_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_file(tiny_folder, tmp_path_factory):
    return converted(tiny_folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def hybrid_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_hybrid(folder)
    return converted(folder, folder / "hybrid.gguf")


@pytest.fixture(scope="session", params=["tiny_file", "hybrid_file"])
def any_file(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def own_products(library_path, tiny_file):
    """For a test of bits that only our kernels promise."""
    with loaded(tiny_file) as model:
        if not model.runner.plan.weights.products:
            pytest.skip("ggml's products serve on this CPU")


@pytest.fixture(scope="session")
def minilm():
    return fetch_model(f"{MINILM}:F16")


@pytest.fixture(scope="session")
def smollm_f16(smollm_folder, tmp_path_factory):
    return converted(smollm_folder, tmp_path_factory.mktemp("gguf") / "smollm.gguf", "F16")


@pytest.fixture(scope="session")
def small_file(tmp_path_factory):
    write_random_llama(path := tmp_path_factory.mktemp("small") / "small.gguf", SMALL, "F16")
    return path


@pytest.fixture(scope="session")
def experts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "experts.gguf"
    write_random_llama(path, dataclasses.replace(SMALL, experts=8), "F16")
    return path


@pytest.fixture(scope="session")
def workers():
    """Their addresses, as --rpc takes them."""
    flags = "--device", "CPU", "--mem", 1500
    with worker(*flags) as first, worker(*flags) as second:
        yield f"{first.address},{second.address}"


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """From a family that sees images to its tiny model."""
    from tests.vision.pictures import Seeing

    return functools.cache(lambda family: Seeing(family, tmp_path_factory.mktemp(family)))
