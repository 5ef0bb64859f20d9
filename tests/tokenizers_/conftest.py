import pytest

from tests.tokenizers_.helpers import PATHS, take_path


@pytest.fixture(params=PATHS)
def either_path(request, monkeypatch):
    """Runs a test through the Python loops, and again through the compiled ones."""
    take_path(monkeypatch, request.param)
