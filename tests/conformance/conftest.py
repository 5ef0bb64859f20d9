from collections import Counter
from dataclasses import dataclass

import pytest

from llamaloom.config.options import LoadOptions
from llamaloom.errors import DownloadError, InputError
from llamaloom.ggml.arena import operation_name
from llamaloom.ggml.library import lib
from llamaloom.ggml.probes import FlashShape
from llamaloom.ggml.types import F16
from llamaloom.hub import fetch_model
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.planning.devices import open_machine
from tests.conformance.skeletons import restore_skeleton, save_skeleton
from tests.conftest import MINILM, SMOLLM
from tests.introspection import operations

CPU = {"device": "none"}


@dataclass(frozen=True)
class Target:
    options: dict
    """They put all of a model on the devices, or for an accelerator all large products."""
    names: list[str]
    has_memory: bool
    description: str = ""
    row_lists: bool = False
    """Whether the devices have flash attention with row lists."""

    def check_ran(self, runner, *, layers=None, prompt=True, lists=True):
        """That the devices multiplied and attended for the last `layers` blocks, and no others."""
        blocks = len(runner.plan.weights.layer_devices) - 1
        layers = blocks if layers is None else layers
        for single in [False] * prompt + [True] * self.has_memory:
            counts = {d.name: ops for d, ops in operations(runner, single=single).items()}
            assert layers < blocks or all(counts[name]["MUL_MAT"] for name in self.names)
            own = sum((counts[name] for name in self.names if name in counts), Counter())
            assert own["MUL_MAT"] >= (4 if self.has_memory else 3) * layers
            if self.has_memory:
                assert own["SET_ROWS"] == 2 * layers
                assert own["FLASH_ATTN_EXT"] + own["SOFT_MAX"] >= layers
                if not single:
                    wanted = layers if self.row_lists and lists else 0
                    assert row_list_nodes(runner, self.names) == wanted
                left = counts["CPU"].keys() - {"VIEW", "RESHAPE", "GET_ROWS"}
                assert bool(left) == (layers < blocks), left


def row_list_nodes(runner, names, *, single=False):
    """The attention nodes with row lists that these devices ran, in the last such graph."""
    workspace = runner._single if single else runner._batched
    graph = runner._graphs.held[workspace].work.graph
    backends = [b for d, b in workspace._backends.items() if set(d.name.split("+")) <= set(names)]
    return sum(
        lib.ggml_backend_sched_get_tensor_backend(workspace.scheduler, node) in backends
        for node in lib.ggml_graph_nodes(graph)[0 : lib.ggml_graph_n_nodes(graph)]
        if operation_name(node) == "FLASH_ATTN_EXT" and node.src[5]
    )


@pytest.fixture(scope="session")
def target(request):
    named = request.config.getoption("--device")
    options = {"device": named} if named else {"rpc": request.getfixturevalue("workers")}
    options.setdefault("device", "RPC0,RPC1")
    try:
        machine = open_machine(installed_plugins(), LoadOptions(**options))
    except InputError as error:
        if not request.config.getoption("--if-present"):
            raise
        pytest.skip(str(error))
    shape = FlashShape(4, 2, 64, 64, F16.id, F16.id, row_lists=True)
    row_lists = all(machine.flashes(gpu, shape) for gpu in machine.gpus)
    machine.close()
    assert row_lists or named, "the suite's own workers run ggml's CPU backend, which has row lists"
    if not machine.gpus:
        return Target(options | {"op_offload": True}, [machine.accelerator.name], False)
    options |= {"n_gpu_layers": "all", "tensor_split": [1] * len(machine.gpus), "op_offload": False}
    names, description = [gpu.name for gpu in machine.gpus], next(iter(machine.gpus)).description
    return Target(options, names, True, description, row_lists)


@pytest.fixture(autouse=True)
def spare_old_llvmpipe(request, target):
    if "experts_file" in request.fixturenames and target.description.startswith(
        "llvmpipe (LLVM 15"
    ):
        pytest.skip("Mesa 22's llvmpipe crashes on ggml's products by experts; Mesa 26's does not")


@pytest.fixture(scope="session")
def gpus(target):
    if not target.has_memory:
        pytest.skip("an accelerator holds no layers")
    return target


@pytest.fixture(scope="session")
def real_file():
    return downloaded(SMOLLM)


@pytest.fixture(scope="session")
def encoder_file():
    return downloaded(MINILM)


@pytest.fixture(scope="session")
def kept(request, tmp_path_factory):
    """From a name and a function that makes a model with torch, to its file.

    With --models, each is kept there as a skeleton, and then the suite needs no torch.
    """
    folder = request.config.getoption("--models")

    def find(name, make):
        skeleton = folder and folder / f"{name.replace(' ', '-')}.xz"
        if not (skeleton and skeleton.exists()):
            pytest.importorskip("torch")
            pytest.importorskip("transformers")
            if not skeleton:
                return make()
            folder.mkdir(parents=True, exist_ok=True)
            save_skeleton(make(), skeleton)
        return restore_skeleton(skeleton, tmp_path_factory.mktemp("kept") / "model.gguf")

    return find


@pytest.fixture(scope="session")
def recurrent_file(request, kept):
    return kept("hybrid", lambda: request.getfixturevalue("hybrid_file"))


@pytest.fixture(scope="session", params=["small_file", "real_file"])
def file(request):
    return request.getfixturevalue(request.param)


def downloaded(repository):
    try:
        return fetch_model(f"{repository}:F16")
    except DownloadError as error:
        pytest.skip(str(error))
