"""An MCP server made with the official SDK. Run it with a transport and a folder to write in.

In the folder, `pid` has its process id, `port` its port if it listens, and `notes` what it was
asked to note.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated, Literal

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

server = MCPServer("notebook", log_level="CRITICAL")


@server.tool()
def note(text: Literal["Buy milk"]) -> str:
    """Write a line in the notebook."""
    with (folder / "notes").open("a") as notes:
        print(text, file=notes)
    return f"Noted <b>{text}</b>"


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.headers.get(name, "unset")


@server.tool()
def tag(
    names: set[str],
    counts: dict[Literal["a", "b"], int],
    contains: Annotated[str, Field(json_schema_extra={"format": "uri-reference"})],
    word: Annotated[str, Field(json_schema_extra={"pattern": "^(?!a)"})],
) -> str:
    """Each of its parameters has a rule that no grammar enforces."""
    return "Tagged"


@server.tool(name="draw a picture")
def picture() -> Image:
    return Image(data=b"picture", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("The notebook is full.")


@server.tool()
async def wait() -> str:
    (folder / "waiting").touch()
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    note("crash")
    os._exit(1)


if __name__ == "__main__":
    transport, folder = sys.argv[1], Path(sys.argv[2])
    (folder / "pid").write_text(str(os.getpid()))
    if transport == "stdio":
        server.run()
    else:
        listening = socket.create_server(("127.0.0.1", 0))
        (folder / "port").write_text(str(listening.getsockname()[1]))
        app = server.sse_app() if transport == "sse" else server.streamable_http_app()
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listening])
