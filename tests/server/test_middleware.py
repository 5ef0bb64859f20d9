from starlette.responses import FileResponse
from starlette.testclient import TestClient

from llamaloom.config.server import ServerOptions
from llamaloom.server.app import Server
from llamaloom.server.registry import ModelRegistry
from llamaloom.server.routes import page


def test_a_response_that_listens_for_a_disconnect_ends(monkeypatch):
    monkeypatch.setattr(page, "_file", lambda *_: FileResponse(__file__))
    app = Server(ServerOptions(), ModelRegistry([], budget=0)).app
    assert "listens_for" in TestClient(app, base_url="http://localhost").get("/page/app.js").text
