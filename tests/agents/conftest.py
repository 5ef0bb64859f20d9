import functools
import socket
import threading

import pytest

from tests.agents import task
from tests.agents.families import FAMILIES
from tests.agents.models import write_model


@pytest.fixture(scope="package")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: write_model(FAMILIES[name], folder / f"{name}.gguf"))


@pytest.fixture(scope="package")
def book():
    """The address of an MCP server, made with the official SDK."""
    import uvicorn
    from mcp.server.mcpserver import MCPServer

    def read_page(book: str, number: int) -> str:
        return task.page(number) if book == "llama" else "There is no such book."

    tools = MCPServer("book", log_level="CRITICAL")
    tools.add_tool(read_page, description=task.DESCRIPTION, structured_output=False)
    server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()
