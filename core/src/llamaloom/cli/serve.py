"""Serve a model over HTTP, with a chat page. With no model, serve all those in the cache.

A flag overrides its LLAMA_ARG_* variable, and that overrides the file of --config.
"""

import argparse
import asyncio
import gc
import logging
import logging.handlers
import os
import queue
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..api.model_spec import ModelSpec, model_specs_of, sampling_models
from ..api.params import overlaid
from ..config import command_line
from ..config.chat import TemplateOptions
from ..config.cluster import ClusterOptions
from ..config.engine import EngineOptions
from ..config.environment import flags_in
from ..config.file import ConfigFile, read_config
from ..config.server import ServerOptions, ServingOptions
from ..config.validation import validate
from ..errors import InputError, LlamaloomError, LlamaloomWarning
from ..hub import unfinished
from ..server.cached_specs import CachedSpecs
from ..server.http import notes
from ..server.http.errors import log
from ..server.registry import ModelRegistry, memory_budget
from ..system.terminal import escape_controls
from . import flags, llama_flags
from .models_folder import read_models_folder

if TYPE_CHECKING:
    from ..server.http.listener import Listener

_SOURCES = {"name", "model", "hf_repo", "config", "models_dir"}
_HANGUP: int | None = getattr(signal, "SIGHUP", None)
_UNLIMITED_MIB = 1 << 30
_DEFAULTS = {"max_queue": 256}
_CACHE_KEEP_ALIVE = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = flags.add_model_flags(parser, required=False)
    source.add_argument("name", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    source.add_argument("--config", metavar="PATH", help="a TOML file of models and settings")
    source.add_argument("--models-dir", metavar="PATH", help="a folder of GGUF models")
    command_line.add_options(parser, "serving", [ServerOptions, ServingOptions])
    add = parser.add_argument
    add(
        "--rerank",
        "--reranking",
        dest="pooling",
        action="store_const",
        const="rank",
        default=argparse.SUPPRESS,
        help="--pooling rank",
    )
    add("--log-file", metavar="PATH", help="log there too")
    add("--log-disable", action="store_true", help="log errors only")
    add(
        "-v",
        "--verbose",
        "--log-verbose",
        action="store_true",
        help="log GET requests and cache use",
    )
    command_line.add_options(parser, "defaults of requests", [TemplateOptions, *sampling_models()])
    command_line.add_options(parser, "loading", [EngineOptions])
    command_line.add_options(parser, "replicas", [ClusterOptions])
    flags.add_hub_flags(parser)
    llama_flags.add_flags(parser, server=True)
    parser.set_defaults(parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    arguments = _with_environment(arguments)
    given = command_line.given_options(arguments, [ServerOptions])
    options = _model_options(arguments)
    sampling = command_line.given_options(arguments, sampling_models())

    def listed_specs(file: ConfigFile | None = None) -> list[ModelSpec]:
        file = file or _read_models(arguments)
        return model_specs_of(file, options, sampling, defaults=_DEFAULTS)

    cluster = validate(ClusterOptions, command_line.given_options(arguments, [ClusterOptions]))
    cache: CachedSpecs | None = None
    reread: Callable[[], Sequence[ModelSpec]] | None
    if all(getattr(arguments, name) is None for name in _SOURCES) and not cluster.ray:
        flags.refuse_hub_flags(arguments)
        cache = CachedSpecs(_DEFAULTS | options, sampling)
        server = validate(ServerOptions, {"keep_alive": _CACHE_KEEP_ALIVE} | given)
        specs, reread = cache.read(), cache.read
    elif arguments.config is None and arguments.models_dir is None:
        server, reread = validate(ServerOptions, given), None
        if server.models_memory or server.models_max:
            raise InputError("--models-memory and --models-max need --config or --models-dir.")
        if arguments.name is not None:
            flags.take_model_name(arguments, arguments.name)
        specs = [flags.lone_model_spec(arguments, _DEFAULTS | options, sampling)]
    else:
        flags.refuse_hub_flags(arguments)
        file, reread = _read_models(arguments), listed_specs
        server, specs = validate(ServerOptions, file.server | given), listed_specs(file)
    start_log(arguments.log_file, quiet=arguments.log_disable, verbose=arguments.verbose)
    if cache:
        log.info("models in the cache: %d. `llamaloom pull owner/name` adds one", len(specs))
    if cluster.ray:
        return _serve_on_ray(cluster, server, specs, reread)

    budget = memory_budget(server.models_memory) if reread else None
    model_registry = ModelRegistry(
        specs, budget=budget, most=server.models_max, idle=server.keep_alive, cache=cache
    )
    run_server(server, model_registry, reread)
    return 0


def run_server(
    options: ServerOptions,
    model_registry: ModelRegistry,
    reread: Callable[[], Sequence[ModelSpec]] | None = None,
) -> None:
    """Serve until SIGINT or SIGTERM. SIGHUP replaces the models with those that `reread` gives."""
    from ..server.app import Server  # FastAPI takes a while to import, and --help does not need it.
    from ..server.http.listener import Listener

    listener = Listener(Server(options, model_registry))
    gc.freeze()  # Or each full collection stops every request while it walks the libraries.
    # A step gives up the GIL for each native call, and waits this long for it beside a busy thread.
    sys.setswitchinterval(0.0005)
    try:
        asyncio.run(_serve(listener, model_registry, reread))
    finally:
        unfinished.remove_own()


def _with_environment(arguments: argparse.Namespace) -> argparse.Namespace:
    parser = arguments.parser
    defaults = vars(parser.parse_args([]))

    def said(parsed: argparse.Namespace) -> dict[str, Any]:
        return {k: v for k, v in vars(parsed).items() if k not in defaults or v != defaults[k]}

    given, variables = said(arguments), said(parser.parse_args(flags_in(os.environ, parser)))
    if given.keys() & _SOURCES:
        variables = {name: value for name, value in variables.items() if name not in _SOURCES}
    return argparse.Namespace(**defaults | overlaid(variables, given))


def _read_models(arguments: argparse.Namespace) -> ConfigFile:
    if arguments.config is None:
        return read_models_folder(arguments.models_dir)
    return read_config(arguments.config)


def _model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = command_line.given_options(
        arguments, [EngineOptions, TemplateOptions, ServingOptions]
    )
    if options.get("n_parallel") == "-1":
        del options["n_parallel"]
    if options.get("cache_ram") == "-1":
        options["cache_ram"] = _UNLIMITED_MIB
    return options


class _LogFormatter(logging.Formatter):
    """A log formatter that escapes clients' text, so it cannot steer a terminal or forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record)).replace("\n", "\n    ")


def start_log(path: str | None = None, *, quiet: bool = False, verbose: bool = False) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if path:
        try:
            handlers.append(logging.handlers.WatchedFileHandler(path, encoding="utf-8"))
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    for handler in handlers:
        handler.setFormatter(_LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.ERROR, handlers=handlers)
    # They would report each client that leaves within a stream, and each banner of an MCP server.
    for name in "uvicorn.error", "mcp":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not quiet:
        for one in log, logging.getLogger("llamaloom.cache"):
            one.setLevel(logging.DEBUG if verbose else logging.INFO)
    # Each request gets its own warnings, and none is remembered.
    warnings.simplefilter("always", LlamaloomWarning)
    warnings.showwarning = lambda message, *_, **__: notes.note(str(message))


async def _serve(
    listener: "Listener",
    model_registry: ModelRegistry,
    reread: Callable[[], Sequence[ModelSpec]] | None,
) -> None:
    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    def reload() -> None:
        try:
            assert reread
            tasks.add(task := loop.create_task(model_registry.replace(reread())))
        except LlamaloomError as error:
            return log.error("The models stay as they are. %s", error)
        task.add_done_callback(tasks.discard)
        return log.info("read the models again")

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(listener.stop))
    if reread and _HANGUP:
        signal.signal(_HANGUP, lambda *_: loop.call_soon_threadsafe(reload))
    try:
        await listener.run()
    finally:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)


def _serve_on_ray(
    cluster: ClusterOptions,
    server: ServerOptions,
    specs: Sequence[ModelSpec],
    reread: Callable[[], Sequence[ModelSpec]] | None,
) -> int:
    from ..server.replicas import replicas

    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    with replicas(cluster, server, specs, lone=reread is None) as deploy:
        for number in filter(None, (signal.SIGINT, signal.SIGTERM, _HANGUP)):
            if signal.getsignal(number) != signal.SIG_IGN or (reread and number == _HANGUP):
                signal.signal(number, lambda number, _: signals.put(number))
        while signals.get() == _HANGUP and reread:
            try:
                deploy(reread())
                log.info("read the models again")
            except LlamaloomError as error:
                log.error("The models were not replaced. %s", error)
        log.info("stopping, once the running requests have finished")
    return 0
