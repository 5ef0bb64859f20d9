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
        """For a file's name, or "listing": an HTTP status, one with its headers, "page" or "cut".

        A list has a fault for each of the next requests.
        """
        self.renamed = {}
        self.storage = None
        """Another hub, to which downloads are redirected."""
        self.headers = []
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
        hub.headers.append(self.headers)
        match = re.fullmatch(r"/api/models/(.+?)/revision/([^/]+)()", path) or re.fullmatch(
            r"/(.+?)/resolve/([^/]+)/(.+)", path
        )
        if not match:
            return self._send(404)
        name, revision, file = map(unquote, match.groups())
        fault = hub.faults.get(file or "listing")
        if isinstance(fault, list):
            # The headers of a file are not what is cut.
            waits = fault[:1] == ["cut"] and self.command == "HEAD"
            fault = fault.pop(0) if fault and not waits else None
        if isinstance(fault, int):
            return self._send(fault)
        if isinstance(fault, tuple):
            return self._send(fault[0], headers=fault[1])
        if name in hub.renamed:
            moved = self.path.replace(name, hub.renamed[name], 1)
            return self._send(307, headers={"Location": moved})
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
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"'}
        data = WEB_PAGE if fault == "page" else files[file]
        if hub.storage:
            linked = {"X-Linked-ETag": headers.pop("ETag"), "X-Linked-Size": len(data)}
            return self._send(302, headers=headers | linked | {"Location": hub.storage.url + path})
        if self.command == "GET":
            hub.downloads.append(file)
        if rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {rest[1]}-{len(data) - 1}/{len(data)}"
            data = data[int(rest[1]) :]
        return self._send(206 if rest else 200, data, headers, cut=fault == "cut")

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
