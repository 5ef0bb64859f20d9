import pytest

from llamaloom import Engine
from tests.checkpoints import CHATML
from tests.server import serving


@pytest.fixture(scope="package")
def smollm_server(smollm_f16):
    with serving("-m", smollm_f16, "-c", 2048, "--alias", "smol") as server:
        yield server


@pytest.fixture(scope="package")
def thinking_server(small_file):
    """Its model has random weights, and always begins by reasoning."""
    with serving("-m", small_file, "--chat-template", CHATML + "<think>", "-c", 512) as server:
        yield server


@pytest.fixture(scope="package")
def smollm_engine(smollm_f16):
    with Engine(smollm_f16, n_ctx=512) as engine:
        yield engine
