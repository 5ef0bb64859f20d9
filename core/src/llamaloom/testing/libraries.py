"""Imports the libraries that the checks compare with, which core does not depend on."""

import importlib
from typing import Any

from ..errors import UnsupportedError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = "llama-cpp-python" if name == "llama_cpp" else name
        raise UnsupportedError(
            f"This check needs {package}: {error}. Install it with pip."
        ) from None
