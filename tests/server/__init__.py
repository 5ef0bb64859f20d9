"""Starts `llamaloom serve` as a user would, on a free port of the loopback address."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.cli import COMMAND


class Server:
    def __init__(self, process):
        self.process, self.lines, self.url = process, [], None
        self.reader = threading.Thread(
            target=lambda: [self.lines.append(x) for x in process.stderr]
        )
        self.reader.start()

    @property
    def log(self):
        return "".join(self.lines)

    def get(self, path, **options):
        return self.http.get(path, **options)

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def ok(self, path, headers=None, **body):
        response = self.post(path, headers, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of a stream, without its last line if that is no JSON."""
        response = self.post(path, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.get("/metrics", headers=headers).text)
        samples = [one for family in families for one in family.samples if one.name == name]
        return sum(one.value for one in samples if labels.items() <= one.labels.items())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def serving(*flags, env=None, ready=True, command=COMMAND, verb=("serve",), status=0, **client):
    process = subprocess.Popen(
        [*command, *verb, "--port", "0", *map(str, flags)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )
    server = Server(process)

    def alive():
        if process.poll() is not None:
            server.reader.join()
            raise AssertionError(server.log)
        return True

    try:
        server.url = eventually(lambda: alive() and re.search(r"listening on (\S+)", server.log))[1]
        url = server.url if "://" in server.url else "http://localhost"
        with httpx2.Client(base_url=url, timeout=120, trust_env=False, **client) as server.http:
            eventually(lambda: not ready or (alive() and server.get("/health").is_success))
            yield server
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
            server.reader.join(5)
    assert "Traceback" not in server.log and "a bug" not in server.log, server.log
    assert process.returncode == status, server.log
