"""The `llamaloom` command. A subcommand's module is imported only when it is the one asked for."""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from .. import __version__
from ..errors import LlamaloomError, did_you_mean
from ..system.terminal import escape_controls, escaped_standard_streams
from .help import refuse_unknown, shorten_help
from .repeats import watch_repeats

COMMANDS = {
    "run": "answer a prompt, or chat",
    "serve": "serve models over HTTP, with a chat page",
    "pull": "download a model, or update it",
    "list": "list the models in the cache",
    "rm": "remove a model from the cache",
    "ps": "list the models that a server has in memory",
    "pipeline": "label, extract from, summarise or embed records, as a TOML file says",
    "embed": "turn texts into vectors, or rank them against a query",
    "tokenize": "turn a text into tokens, or tokens into text",
    "bench": "measure prompt and generation speed",
    "batched-bench": "measure the speed of several requests at once",
    "convert": "write a Hugging Face checkpoint or a PEFT adapter as GGUF",
    "quantize": "quantize a GGUF model to smaller types",
    "imatrix": "collect an importance matrix (imatrix) for quantization",
    "perplexity": "measure perplexity, and KL divergence from a base model",
    "compare": "measure the size, speed and divergence of several quantizations",
    "inspect": "describe or check a model, or copy it with other metadata",
    "split": "split a model into shards, or merge them",
    "merge-lora": "merge LoRA adapters into a model's weights",
    "control-vector": "make a control vector from pairs of prompts",
    "lookup-create": "count a text's n-grams, for speculative decoding by lookup",
    "cache": "list or clear the files that were downloaded and converted",
    "rpc-worker": "serve this machine's devices to clients that name it with --rpc",
    "check-family": "compare a model family with transformers and llama.cpp",
    "plugins": "list the installed plugins and devices, and what is wrong with any",
}
_WRITERS = """convert quantize imatrix perplexity compare inspect split merge-lora control-vector
    lookup-create pipeline pull"""
_INTERMIXED = ("run", "pull", "rm", "quantize", "compare", "cache")
_ELSEWHERE = {"ls": "list", "delete": "rm", "remove": "rm", "download": "pull", "chat": "run"}
_ELSEWHERE |= {"show": "inspect", "help": "--help"}
"""Other programs' commands, with the one to suggest."""
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Terminated(KeyboardInterrupt):
    """A signal to stop, with its number. A `SystemExit` would pass for a plugin's failure."""


def main(argv: Sequence[str] | None = None) -> int:
    starting = _lasting_objects() if argv is None else contextlib.nullcontext()
    argv = sys.argv[1:] if argv is None else [*argv]  # Here, `list` may be the submodule.
    # numpy would start a BLAS thread for each core, to spin beside ggml's. It has no use for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A parent may have left the pipe non-blocking, and a read would then stop where it runs dry.
    with contextlib.suppress(OSError):
        if sys.platform != "win32" and not os.isatty(0):
            os.set_blocking(0, True)
    try:
        with escaped_standard_streams(), warnings.catch_warnings():
            once = functools.cache(say)  # An option is checked early, and again where it is used.
            warnings.showwarning = lambda message, *_, **__: once(f"warning: {message}")
            with starting:
                arguments = _parse(argv)
            status: int = arguments.execute(arguments)
            sys.stdout.flush()
            return status
    except LlamaloomError as error:
        say(f"error: {error}")
    except MemoryError:
        say("error: Out of memory. Lower the context (-c) or use a smaller quantization.")
    except _Terminated as stop:
        return 128 + int(stop.args[0])
    except KeyboardInterrupt:
        say("interrupted")
        return _INTERRUPTED
    except OSError as error:
        # Python flushes standard output at exit, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        say(f"error: {error}")
    return 1


def say(message: str) -> None:
    """Tell the user something that is not the command's output. It is always escaped."""
    print(f"llamaloom: {escape_controls(message)}", file=sys.stderr)


@contextlib.contextmanager
def unwinding_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind a block as Ctrl-C does, so that it removes unfinished files."""
    on_main = threading.current_thread() is threading.main_thread()
    before = _exit_on("SIGTERM", "SIGHUP") if on_main else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit_on(*names: str) -> dict[signal.Signals, Any]:
    """Return the handlers that were replaced."""

    def stop(number: int, _: object) -> None:
        raise _Terminated(number)

    return {
        number: signal.signal(number, stop)
        for number in signal.Signals
        if number.name in names and signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }


@contextlib.contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keep the garbage collector off what imports make. That would take a tenth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="llamaloom",
        description="Run GGUF language models. `llamaloom COMMAND --help` lists a command's flags.",
        epilog="`llamaloom plugins` lists the commands that plugins add.",
    )
    vars(parser)["color"] = False  # Python 3.14's colours would be escaped like any others.
    parser.add_argument("--version", action="version", version=f"llamaloom {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    asked = argv[0] if argv else None
    summaries = COMMANDS
    plugin: Any = None
    if asked and asked not in COMMANDS and not asked.startswith("-"):
        from ..plugins import installed_plugins  # Only now, because discovery is slow.
        from .plugin_commands import PluginCommand

        summaries = dict.fromkeys(installed_plugins().commands.names, "") | COMMANDS
        if asked not in summaries:
            hint = did_you_mean(_ELSEWHERE.get(asked, asked), [*summaries, "--help"])
            parser.error(f"there is no command {asked!r:.80}.{hint}")
        plugin = PluginCommand(asked)
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name == asked:
            module = plugin or importlib.import_module("." + name.replace("-", "_"), __name__)
            if name in _WRITERS.split():  # So that they remove their unfinished files.
                _exit_on("SIGTERM", "SIGHUP")
            command.description = module.__doc__
            watch_repeats(command)
            module.add_arguments(command)
            command.set_defaults(execute=module.execute)
            shorten_help(command, name)
            if name in _INTERMIXED:  # They take flags between their positional arguments.
                arguments, unknown = command.parse_known_intermixed_args(argv[1:])
            else:
                arguments, unknown = command.parse_known_args(argv[1:])
            refuse_unknown(command, unknown)
            return arguments
    refuse_unknown(parser, [*{*argv[:1]} - {*parser._option_string_actions}])
    return parser.parse_args(argv or ["--help"])
