import pytest

from benchmarks.random_models import Sizes, write_random_llama
from llamaloom import tools
from tests.tools import TEXT


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """As small as the blocks of every type allow, because some are slow to write."""
    sizes = Sizes(layers=1, width=256, hidden=256, heads=4, kv_heads=1, vocabulary=288, gain=1.2)
    write_random_llama(path := tmp_path_factory.mktemp("least") / "least.gguf", sizes, "F16")
    return path


@pytest.fixture(scope="session")
def matrix(model, text_file):
    return tools.imatrix(model, text_file, model.with_name("imatrix.gguf"), n_ctx=128).path


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "out.gguf"
