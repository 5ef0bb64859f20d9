"""Refuses a second value for a flag that takes one."""

import argparse
import re
from typing import Any

from ..errors import warn

_CONTENT = re.compile(r"PATH|FILE|FOLDER|MODEL|REPO|TEXT|JSON|GBNF|PATTERN")
"""The metavars of values that are data, as against settings."""


def watch_repeats(parser: argparse.ArgumentParser) -> None:
    """Refuse a second file, model or text. Of two settings the last holds, with a warning.

    It applies to the flags that are added afterwards.
    """
    given: dict[str, Any] = {}

    class StoreOnce(argparse.Action):
        def __call__(
            self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
        ) -> None:
            if flag and given.setdefault(self.dest, value) != value:
                if self.choices is None and _CONTENT.match(str(self.metavar or "TEXT")):
                    cause = "is given twice, and one would be dropped. Give one, or join the two"
                    raise argparse.ArgumentError(self, cause)
                warn(f"{flag} is given twice, and only the last value holds.")
            setattr(namespace, self.dest, value)

    parser.register("action", None, StoreOnce)
