"""One request's NaN fails that request alone, on every kind of attention."""

import pytest

from llamaloom import Engine
from tests.architectures.families import prepared
from tests.models import PATHS
from tests.nan import check_nan_is_contained, poisoned


@pytest.mark.parametrize("path", ["own kernels", "ggml flash", "ggml plain"])
@pytest.mark.parametrize("name", ["mistral", "mistral with a window", "qwen35"])
def test_a_nan_reaches_no_request_beside_it_or_after_it(name, path, tmp_path):
    sizes = {"sliding_window": 160} if "window" in name else {}
    model = poisoned(prepared(name, tmp_path, **sizes)[1], tmp_path / "nan.gguf")
    with Engine(model, n_ctx=1024, n_ubatch=32, **PATHS[path]) as engine:
        check_nan_is_contained(engine)


@pytest.mark.parametrize("name", ["mistral", "qwen35"])
def test_a_nan_on_disk_reaches_no_request_after_a_restart(name, tmp_path):
    model = poisoned(prepared(name, tmp_path)[1], tmp_path / "nan.gguf")
    for _ in range(2):
        options = {"n_ctx": 1024, "n_ubatch": 32, "cache_dir": tmp_path / "cache"}
        with Engine(model, **options, **PATHS["ggml plain"]) as engine:
            check_nan_is_contained(engine)
