"""Entries of an MCP config for the server in mcp_server.py."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from tests.server import eventually

SCRIPT = Path(__file__).with_name("mcp_server.py")


def on_stdio(folder, **settings):
    folder.mkdir(exist_ok=True)
    return {"command": sys.executable, "args": [str(SCRIPT), "stdio", str(folder)], **settings}


@contextlib.contextmanager
def listening(transport, folder):
    """Starts one, and gives its process. `url_of` waits for it."""
    folder.mkdir(exist_ok=True)
    with subprocess.Popen([sys.executable, SCRIPT, transport, folder]) as process:
        try:
            yield process
        finally:
            process.kill()


def number_in(file):
    return int(eventually(lambda: file.exists() and file.read_text()))


def url_of(transport, folder):
    path = "sse" if transport == "sse" else "mcp"
    return f"http://127.0.0.1:{number_in(folder / 'port')}/{path}"


def write_config(folder, document):
    (path := folder / "mcp.json").write_text(json.dumps(document))
    return path


def notes_in(folder):
    return (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
