"""List the models that a running `llamaloom serve` has in memory."""

import argparse
import http.client
import json
import math
import os
import time
import urllib.error
import urllib.request
from typing import Any

from ..errors import InputError
from . import flags, reports

_TIMEOUT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, variable = parser.add_argument, os.environ.get
    host, port = variable("LLAMA_ARG_HOST") or "127.0.0.1", variable("LLAMA_ARG_PORT") or "8080"
    add(
        "--host", default=host, help="the server's address, or its whole URL (default: %(default)s)"
    )
    add("--port", default=port, type=flags.count, metavar="N", help="(default: %(default)s)")
    add("--api-key", default=variable("LLAMA_API_KEY"), metavar="KEY", help="also LLAMA_API_KEY")
    reports.add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    url = arguments.host.rstrip("/")
    if "://" not in url:
        host = f"[{url.strip('[]')}]" if url.count(":") > 1 else url
        url = f"http://{host}" if url.count(":") == 1 else f"http://{host}:{arguments.port}"
    try:
        listed = _get(f"{url}/v1/models", arguments.api_key)["data"]
        models = [one for one in listed if one["status"]["value"] != "unloaded"]
        rows = list(map(_row, models))
    except urllib.error.HTTPError as error:
        advice = "Give its key with --api-key" if error.code == 401 else "Check --host and --port"
        raise InputError(f"{url} answers {error.code} {error.reason}. {advice}.") from None
    except OSError as error:
        raise InputError(
            f"No server answers at {url}: {getattr(error, 'reason', error)}. Start one with "
            "`llamaloom serve`, or give --host and --port."
        ) from None
    except (ValueError, LookupError, TypeError, OverflowError, http.client.HTTPException):
        raise InputError(f"{url} is not a llamaloom server. Check --host and --port.") from None
    if arguments.json:
        reports.print_json(models)
    else:
        reports.print_table([("NAME", "SIZE", "DEVICE", "CONTEXT", "UNLOADS"), *rows])
    return 0


def _get(url: str, keys: str | None) -> Any:
    request = urllib.request.Request(url)
    if keys:
        request.add_unredirected_header("Authorization", f"Bearer {keys.split(',')[0].strip()}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=_TIMEOUT_SECONDS) as response:
        return json.load(response)


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    if not (meta := model["meta"]):
        return str(model["id"]), "", "loading", "", ""
    unloads = "never"
    if meta["expires_at"] is not None:
        seconds = max(0, math.ceil(meta["expires_at"] - time.time()))
        unloads = f"in {seconds} s" if seconds < 120 else f"in {round(seconds / 60)} min"
    size = reports.megabytes(meta["memory"])
    return str(model["id"]), size, str(meta["device"]), str(meta["n_ctx"]), unloads
