"""Lets huggingface_hub write to stderr only when progress was asked for."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

from huggingface_hub.utils.tqdm import tqdm


@contextlib.contextmanager
def hub_logging(*, shown: bool) -> Iterator[None]:
    """Mute the handler that it gives its own logger, for this thread alone."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return shown or record.thread != thread or record.levelno < logging.WARNING

    handlers = logging.getLogger("huggingface_hub").handlers[:1]
    for handler in handlers:
        handler.addFilter(passes)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(passes)


def bar_class(*, shown: bool) -> type[tqdm]:
    """The `tqdm_class` for `hf_hub_download`."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": not shown, "mininterval": 0.1 if sys.stderr.isatty() else 5}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    return Bar
