"""Lets huggingface_hub write to stderr only when progress was asked for."""

import contextlib
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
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


def bar_class(report: Callable[[int], None], *, shown: bool) -> type[tqdm]:
    """The `tqdm_class` for one `hf_hub_download`, which also reports the bytes so far."""
    counts = Counter[int]()  # A download may have two bars: for receiving, and for writing.

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": not shown, "mininterval": 0.1 if sys.stderr.isatty() else 5}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> bool | None:
            counts[id(self)] += int(n)
            report(max(counts.values()))
            return super().update(n)

    return Bar
