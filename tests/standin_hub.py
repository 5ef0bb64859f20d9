"""A model hub on loopback, with as much of the protocol as huggingface_hub needs to download."""

import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WEB_PAGE = b"<!DOCTYPE html><html><body>Please log in</body></html>"


@dataclass
class Repo:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    token: str | None = None
    gated: bool = False


class StandInHub:
    def __init__(self):
        self.repos = {}
        self.requests = []
        self.downloads = []
        self.faults = {}
        """For a file's name, or "listing": an HTTP status, "page" or "cut"."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, files, *, branch="main", token=None, gated=False):
        """Return the commit. With a token the repository is private, unless it is gated."""
        repo = self.repos.setdefault(name, Repo(token=token, gated=gated))
        commit = hashlib.sha1(f"{name} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit], repo.branches[branch] = dict(files), commit
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def closed_port_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        match = re.fullmatch(r"/api/models/(.+?)/revision/([^/]+)()", path) or re.fullmatch(
            r"/(.+?)/resolve/([^/]+)/(.+)", path
        )
        if not match:
            return self._send(404)
        name, revision, file = map(unquote, match.groups())
        fault = hub.faults.get(file or "listing")
        if isinstance(fault, int):
            return self._send(fault)
        repo = hub.repos.get(name)
        allowed = repo and (
            repo.token is None or self.headers.get("Authorization") == f"Bearer {repo.token}"
        )
        if not allowed and not (repo and repo.gated):
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = repo.branches.get(revision, revision)
        if commit not in repo.commits:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = repo.commits[commit]
        if not file:
            siblings = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
            listing = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            return self._send(200, WEB_PAGE if fault == "page" else listing)
        if not allowed:
            return self._send(401, headers={"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(file)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"'}
        data = WEB_PAGE if fault == "page" else files[file]
        return self._send(200, data, headers, cut=fault == "cut")

    do_HEAD = do_GET

    def _send(self, status, body=b"", headers=None, *, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass
