"""Runs the server as replicas on Ray Serve, behind the proxy on the cluster's head."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..api.model_spec import ModelSpec
from ..config.cluster import ClusterOptions
from ..config.server import ServerOptions
from ..errors import ComputeError, InputError, UnsupportedError
from ..remote.ray import connected, share_out
from .app import Server
from .http.auth import ApiKeys, listed_keys
from .http.listener import announce
from .registry import ModelRegistry, memory_budget

_NAME = "llamaloom"
_ONE_PROCESS = (
    *("rate_limit", "slot_save_path", "mcp_config", "threads_http", "max_connections"),
    "responses_memory",
)
_SPARE_REQUESTS = 64  # For the routes that need no model.


class _Replica:
    async def __init__(  # type: ignore[misc]
        self, options: ServerOptions, specs: Sequence[ModelSpec], lone: bool
    ) -> None:
        budget = None if lone else memory_budget(options.models_memory)
        model_registry = ModelRegistry(
            specs, budget=budget, most=options.models_max, idle=options.keep_alive
        )
        self._server = Server(options, model_registry, replica=True)
        await model_registry.start()

    def __serve_build_asgi_app__(self) -> Any:
        return self._server.app


@contextlib.contextmanager
def replicas(
    cluster: ClusterOptions, options: ServerOptions, specs: Sequence[ModelSpec], *, lone: bool
) -> Iterator[Callable[[Sequence[ModelSpec]], None]]:
    """Serve on replicas within this context, and yield a function that replaces their models."""
    options = _for_replicas(options)
    for spec in specs if len(specs) == 1 else ():
        spec.fetch()  # Its errors are clearer here, and replicas on this node then find it.
    with connected(cluster) as ray:
        from ray import serve

        if serve.status().proxies:
            raise InputError(
                "Ray Serve runs on this cluster already, with an address of its own. Stop it "
                "first, with ray.serve.shutdown()."
            )
        share = share_out(ray, cluster)

        def deploy(specs: Sequence[ModelSpec]) -> None:
            most = sum(spec.load.n_parallel + spec.load.max_queue for spec in specs)
            deployment = serve.deployment(
                serve.ingress()(_Replica),
                name=_NAME,
                num_replicas=share.workers,
                ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
                max_ongoing_requests=most + _SPARE_REQUESTS,
                graceful_shutdown_timeout_s=options.drain_timeout,
                max_constructor_retry_count=1,
            )
            sized = [_with_threads(spec, share.cpus) for spec in specs]
            with _explained(serve):
                serve.run(deployment.bind(options, sized, lone), name=_NAME)

        http = {"host": options.host, "port": options.port}
        http |= {"ssl_certfile": options.ssl_cert_file, "ssl_keyfile": options.ssl_key_file}
        try:
            with _explained(serve):
                # Ray's access log would have the paths and queries as they were sent.
                quiet = {"log_level": "WARNING", "enable_access_log": False}
                serve.start(proxy_location="HeadOnly", http_options=http, logging_config=quiet)
            deploy(specs)
            announce(options, (options.host, options.port), keyed=ApiKeys(options).needed)
            yield deploy
        finally:
            serve.shutdown()


def _for_replicas(options: ServerOptions) -> ServerOptions:
    """The options with a port and the key file's keys, since other nodes may lack the file."""
    for name in _ONE_PROCESS:
        if getattr(options, name) != ServerOptions.model_fields[name].default:
            raise UnsupportedError(
                f"--{name.replace('_', '-')} is not supported with --ray: it is about one process, "
                "and a request may reach any replica. Leave one of the two out."
            )
    if options.host.endswith(".sock"):
        raise UnsupportedError("A Unix socket is not supported with --ray. Give --host an address.")
    if options.ssl_cert_file and not options.ssl_key_file:
        raise InputError("With --ray, give the certificate's key too (--ssl-key-file).")
    if not (port := options.port):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
    own = {"port": port, "api_key": listed_keys(options), "api_key_file": None}
    return options.model_copy(update=own)


def _with_threads(spec: ModelSpec, cpus: int) -> ModelSpec:
    threads = spec.load.n_threads if spec.load.n_threads > 0 else cpus
    return replace(spec, load=spec.load.model_copy(update={"n_threads": threads}))


@contextlib.contextmanager
def _explained(serve: Any) -> Iterator[None]:
    """A failed deployment's status holds the replica's traceback, whose last line says why."""
    try:
        yield
    except RuntimeError as error:
        application = serve.status().applications.get(_NAME)
        said = [one.message for one in application.deployments.values()] if application else []
        cause = ("".join(said) or str(error)).strip().rpartition("\n")[2]
        raise ComputeError(f"Ray Serve could not start the server: {cause}") from error
