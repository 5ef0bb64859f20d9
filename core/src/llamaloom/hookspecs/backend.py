"""What a backend plugin provides."""

from pathlib import Path
from typing import ClassVar


class Backend:
    """A compiled ggml backend. Raise `PluginError` from `__init__` if it cannot run here."""

    native: ClassVar[Path]
    """The folder that buildkit filled. Core checks its ggml source, then loads its best library."""

    flash_attention: ClassVar[bool] = True
    """Whether ggml's flash kernel is the faster attention here, for users who do not choose."""
