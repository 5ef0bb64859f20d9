"""Serve a model to clients of OpenAI, Anthropic and llama-server, with a chat page.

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
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..api.offers import Offer, offers_of, sampling_models
from ..config import command_line
from ..config.chat import TemplateOptions
from ..config.cluster import ClusterOptions
from ..config.engine import EngineOptions
from ..config.environment import flags_in
from ..config.file import read_config
from ..config.server import ServerOptions, ServingOptions
from ..config.validation import validate
from ..errors import InputError, LlamaloomError, LlamaloomWarning
from ..server import notes
from ..server.failures import log
from ..server.shelf import Shelf, memory_budget
from . import flags, llama_server

if TYPE_CHECKING:
    from ..server.listening import Listener

_RIVALS = [
    ("model", "hf_repo", "config"),
    ("chat_template", "chat_template_file"),
    ("rope_scale", "rope_freq_scale"),
]
"""A flag for one of a group overrides the variables of all."""
_UNLIMITED_MIB = 1 << 30
_DEFAULTS = {"max_queue": 256}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = flags.add_model_flags(parser, required=False)
    source.add_argument("--config", metavar="PATH", help="a TOML file of models and settings")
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
    add("--rope-scale", type=float, metavar="N", help="stretch the context N times")
    add("--log-file", metavar="PATH", help="log there too")
    add("--log-disable", action="store_true", help="log errors only")
    add("-v", "--verbose", "--log-verbose", action="store_true", help="log GET requests too")
    command_line.add_options(parser, "defaults of requests", [TemplateOptions, *sampling_models()])
    command_line.add_options(parser, "loading", [EngineOptions])
    command_line.add_options(parser, "replicas", [ClusterOptions])
    flags.add_hub_flags(parser)
    llama_server.add_flags(parser)
    parser.set_defaults(parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    arguments = _with_environment(arguments)
    given = command_line.given_options(arguments, [ServerOptions])
    options, sampling = (
        _model_options(arguments),
        command_line.given_options(arguments, sampling_models()),
    )
    reread: Callable[[], Sequence[Offer]] | None = None
    if (config := arguments.config) is not None:
        flags.refuse_hub_flags(arguments)
        server = validate(ServerOptions, read_config(config).server | given)
        reread = lambda: offers_of(read_config(config), options, sampling, defaults=_DEFAULTS)  # noqa: E731
        offers = reread()
    else:
        server = validate(ServerOptions, given)
        if server.models_memory or server.models_max:
            raise InputError("--models-memory and --models-max have no effect without --config.")
        offers = [flags.lone_offer(arguments, _DEFAULTS | options, sampling)]
    _start_log(arguments)
    cluster = validate(ClusterOptions, command_line.given_options(arguments, [ClusterOptions]))
    if cluster.ray:
        return _serve_on_ray(cluster, server, offers, reread)

    from ..server.app import Server  # FastAPI takes a while to import, and --help does not need it.
    from ..server.listening import Listener

    budget = memory_budget(server.models_memory) if reread else None
    shelf = Shelf(offers, budget=budget, most=server.models_max)
    listener = Listener(Server(server, shelf))
    gc.freeze()  # Or each full collection stops every request while it walks the libraries.
    asyncio.run(_serve(listener, shelf, reread))
    return 0


def _with_environment(arguments: argparse.Namespace) -> argparse.Namespace:
    parser = arguments.parser
    merged = vars(parser.parse_args(flags_in(os.environ, parser)))
    given = {name: value for name, value in vars(arguments).items() if name not in merged}
    given |= {n: v for n, v in vars(arguments).items() if v != parser.get_default(n)}
    for name in (name for group in _RIVALS if given.keys() & group for name in group):
        merged.pop(name, None)
        if parser.get_default(name) != argparse.SUPPRESS:
            merged[name] = None
    return argparse.Namespace(**merged | given)


def _model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = command_line.given_options(
        arguments, [EngineOptions, TemplateOptions, ServingOptions]
    )
    if options.get("n_parallel") == "-1":
        del options["n_parallel"]
    if options.get("cache_ram") == "-1":
        options["cache_ram"] = _UNLIMITED_MIB
    if (scale := arguments.rope_scale) is not None:
        if not scale > 0:
            raise InputError(f"--rope-scale is {scale}. Give a number above 0.")
        options["rope_freq_scale"] = 1 / scale
    return options


def _start_log(arguments: argparse.Namespace) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if path := arguments.log_file:
        try:
            handlers.append(logging.handlers.WatchedFileHandler(path, encoding="utf-8"))
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    form = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.ERROR, format=form, handlers=handlers)
    # They would report each client that leaves within a stream, and each banner of an MCP server.
    for name in "uvicorn.error", "mcp":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not arguments.log_disable:
        log.setLevel(logging.DEBUG if arguments.verbose else logging.INFO)
    # Each request gets its own warnings, and none is remembered.
    warnings.simplefilter("always", LlamaloomWarning)
    warnings.showwarning = lambda message, *_, **__: notes.note(str(message))


async def _serve(
    listener: "Listener", shelf: Shelf, reread: Callable[[], Sequence[Offer]] | None
) -> None:
    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    def reload() -> None:
        try:
            assert reread
            tasks.add(task := loop.create_task(shelf.replace(reread())))
        except LlamaloomError as error:
            return log.error("The models stay as they are. %s", error)
        task.add_done_callback(tasks.discard)
        return log.info("read the models again")

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(listener.stop))
    if reread and hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(reload))
    try:
        await listener.run()
    finally:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)


def _serve_on_ray(
    cluster: ClusterOptions,
    server: ServerOptions,
    offers: Sequence[Offer],
    reread: Callable[[], Sequence[Offer]] | None,
) -> int:
    from ..server.replicas import replicas

    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    with replicas(cluster, server, offers, lone=reread is None) as deploy:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN or (reread and number == signal.SIGHUP):
                signal.signal(number, lambda number, _: signals.put(number))
        while signals.get() == signal.SIGHUP and reread:
            try:
                deploy(reread())
                log.info("read the models again")
            except LlamaloomError as error:
                log.error("The models were not replaced. %s", error)
        log.info("stopping, once the running requests have finished")
    return 0
