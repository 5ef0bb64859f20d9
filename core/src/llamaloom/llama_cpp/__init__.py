"""A drop-in for llama-cpp-python's high-level API.

Import it in that package's place, or call `install()` before the code that imports `llama_cpp`.
"""

import importlib
import pkgutil
import sys

from ..errors import InputError
from . import llama_chat_format as llama_chat_format
from . import llama_speculative as llama_speculative
from .llama import *  # noqa: F403
from .llama_cache import *  # noqa: F403
from .llama_cpp import *  # noqa: F403
from .llama_grammar import *  # noqa: F403
from .llama_tokenizer import *  # noqa: F403
from .llama_types import *  # noqa: F403

__version__ = "0.3.38"
"""The release of llama-cpp-python whose interface this has."""


def install() -> None:
    """Make `import llama_cpp` give this module, for the rest of the process."""
    this = sys.modules[__name__]
    if sys.modules.setdefault("llama_cpp", this) is not this:
        raise InputError("llama-cpp-python has been imported already. Call install() before that.")
    for module in pkgutil.iter_modules(this.__path__):
        sys.modules[f"llama_cpp.{module.name}"] = importlib.import_module(
            f".{module.name}", __name__
        )
