"""The background thread that does a disk cache's writing."""

import os
import threading
from collections import deque
from collections.abc import Callable

MAX_QUEUED_BYTES = 256 << 20
_JOB_BYTES = 16 << 10  # What a job counts for beside its data, so that their number is bounded too.


class BackgroundWriter:
    """Runs jobs in order, on a thread that exists only while there are some.

    The thread is no daemon, so the interpreter waits for it at exit.
    """

    def __init__(self) -> None:
        self._reset()

    @property
    def has_room(self) -> bool:
        """Whether a job may be submitted. The queue then passes its limit by that job at most."""
        self._reset_after_fork()
        return self._queued_bytes < MAX_QUEUED_BYTES

    def submit(self, job: Callable[[], None], size: int = 0) -> None:
        self._reset_after_fork()
        with self._changed:
            if not self._jobs:
                threading.Thread(target=self._run, name="llamaloom-disk", daemon=False).start()
            self._jobs.append((job, size + _JOB_BYTES))
            self._queued_bytes += size + _JOB_BYTES

    def flush(self) -> None:
        """Wait for the jobs that have been submitted."""
        self._reset_after_fork()
        with self._changed:
            last = self._done + len(self._jobs)
            self._changed.wait_for(lambda: self._done >= last)

    def _run(self) -> None:
        with self._changed:
            more = bool(self._jobs)
        while more:
            try:
                self._jobs[0][0]()
            except Exception as error:  # Or `flush` would wait for ever.
                details = type(error), error, error.__traceback__, threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs(details))
            with self._changed:
                self._queued_bytes -= self._jobs.popleft()[1]
                self._done += 1
                more = bool(self._jobs)
                self._changed.notify_all()

    def _reset_after_fork(self) -> None:
        if self._process != os.getpid():
            self._reset()

    def _reset(self) -> None:
        self._process, self._changed = os.getpid(), threading.Condition()
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()  # The first one is running.
        self._queued_bytes = self._done = 0
