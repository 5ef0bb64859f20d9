"""RPC workers on loopback, started as a user would start them."""

import contextlib
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.cli import COMMAND

RUNNING = []
"""Their logs go into the report of a test that fails."""


class Worker:
    def __init__(self, log, *flags):
        self._log = Path(log.name)
        command = [*COMMAND, "rpc-worker", "--port", "0", "--threads", "1", *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        return self.wait_for(r"lending .* on (\S+)\n")[1]

    def wait_for(self, pattern):
        deadline = time.monotonic() + 60
        while not (found := re.search(pattern, self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.02)
        return found

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(30)


@contextlib.contextmanager
def worker(*flags):
    with tempfile.NamedTemporaryFile() as log:
        started = Worker(log, *flags)
        RUNNING.append(started)
        try:
            yield started
        finally:
            RUNNING.remove(started)
            started.process.kill()
            started.process.wait()
