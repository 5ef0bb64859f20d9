"""Lets huggingface_hub write to stderr only when progress was asked for."""

import contextlib
import inspect
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    tqdm,
)

_DOWNLOAD_BARS = ("huggingface_hub.http_get", "huggingface_hub.xet_get")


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


@contextlib.contextmanager
def download_output(*, shown: bool) -> Iterator[dict[str, Any]]:
    """Yield further arguments for `hf_hub_download`."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": not shown, "mininterval": 0.1 if sys.stderr.isatty() else 5}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    with hub_logging(shown=shown), contextlib.ExitStack() as stack:
        if "tqdm_class" in inspect.signature(huggingface_hub.hf_hub_download).parameters:
            yield {"tqdm_class": Bar}
            return
        # Older versions have only a switch for the whole process, so it is put back at once.
        for name in _DOWNLOAD_BARS:
            if not shown and not are_progress_bars_disabled(name):
                disable_progress_bars(name)
                stack.callback(enable_progress_bars, name)
        yield {}
