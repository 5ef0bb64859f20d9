"""The state that all of a server's requests share."""

import asyncio
import os
import time
from collections import defaultdict

from ..api.media import Media
from ..config.server import ServerOptions
from ..errors import InputError
from . import mcp
from .http.auth import ApiKeys, SitePolicy
from .metrics import Metrics
from .registry import ModelRegistry
from .response_store import ResponseStore

_DEFAULT_THREADS = 8


class ServerState:
    """A server's options, models, API keys and metrics. A `replica` is one of Ray Serve's."""

    def __init__(
        self, options: ServerOptions, model_registry: ModelRegistry, *, replica: bool = False
    ) -> None:
        self.replica = replica
        if options.slot_save_path is not None and not os.path.isdir(options.slot_save_path):
            raise InputError(f"{options.slot_save_path} is not a folder. Make it, for the slots.")
        if options.media_path is not None and not os.path.isdir(options.media_path):
            raise InputError(f"{options.media_path} is not a folder. Name one for --media-path.")
        self.media = Media(options.media_host, any_file=False, folder=options.media_path)
        self.options, self.model_registry, self.started = options, model_registry, int(time.time())
        self.sites, self.keys = SitePolicy(options), ApiKeys(options)
        self.bridge = mcp.Bridge(mcp.read_config(options.mcp_config) if options.mcp_config else ())
        self.threads = options.threads_http if options.threads_http > 0 else _DEFAULT_THREADS
        share = max(1, self.threads // 2) if self.keys.needed else self.threads
        self.turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(share))
        # A replica stores no responses, since the next request may reach another.
        capacity = 0 if replica else options.responses_memory << 20
        self.responses = defaultdict[str, ResponseStore](lambda: ResponseStore(capacity))
        self.pulling = asyncio.Lock()  # One model is downloaded and converted at a time.
        self.metrics = Metrics(model_registry)
        model_registry.on_load = self.metrics.watch
