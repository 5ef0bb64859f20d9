"""The subcommands that plugins add."""

import argparse
import contextlib
from collections.abc import Iterator

from ..errors import LlamaloomError
from ..plugins import installed_plugins


class PluginCommand:
    """A plugin's `Command`, whose faults are reported as its distribution's."""

    def __init__(self, name: str) -> None:
        self._name, self._catalog = name, installed_plugins().commands
        with self._blamed():
            self._command = self._catalog.load(name)()
        self.__doc__ = self._command.__doc__

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        with self._blamed():
            self._command.add_arguments(parser)

    def execute(self, arguments: argparse.Namespace) -> int:
        with self._blamed():
            return self._command.execute(arguments)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (LlamaloomError, OSError, MemoryError):  # `main` has words for these.
            raise
        except Exception as error:
            raise self._catalog.broken(self._name, error) from error
