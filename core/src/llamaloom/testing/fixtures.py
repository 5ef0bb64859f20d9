"""For a conftest.py: `pytest_plugins = ["llamaloom.testing.fixtures"]`."""

from collections.abc import Callable
from typing import Any

import pytest

from . import checking


@pytest.fixture
def check_family(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., dict[str, float]]:
    """`llamaloom.testing.check_family`, which leaves its files in a folder of the test's."""

    def check(config: Any, **options: Any) -> dict[str, float]:
        return checking.check_family(config, folder=tmp_path_factory.mktemp("family"), **options)

    return check
