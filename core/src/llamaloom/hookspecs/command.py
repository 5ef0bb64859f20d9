"""The contract of command plugins, which add a subcommand to `llamaloom`."""

import abc
import argparse


class Command(abc.ABC):
    """A subcommand. Its docstring is its help, and the first line of that its summary."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:  # noqa: B027
        """Declare its flags and positional arguments."""

    @abc.abstractmethod
    def execute(self, arguments: argparse.Namespace) -> int:
        """Run, and return the exit status. A `LlamaloomError` is printed as a message."""
