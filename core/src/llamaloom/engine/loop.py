"""The engine loop, on a thread that exists only while there is work."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Container, Hashable, Sequence

from ..errors import InputError, QueueFullError
from ..runtime.base_runner import closed
from ..runtime.runner import ModelRunner
from .batch_scheduler import BatchScheduler
from .overlap_executor import OverlapExecutor
from .requests.base import Request, RequestGroup, forked
from .speculative.speculator import Speculator
from .step_executor import StepExecutor

_loops: "weakref.WeakSet[EngineLoop]" = weakref.WeakSet()


class EngineLoop:
    """Takes requests from any thread, and runs steps until the batch scheduler is idle."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None,
        end_tokens: Container[int],
        *,
        max_queue: int,
        overlap: bool,
    ) -> None:
        self.batch_scheduler = BatchScheduler(runner, speculator)
        self.executor = (
            OverlapExecutor(runner, self.batch_scheduler, end_tokens)
            if overlap
            else StepExecutor(runner, self.batch_scheduler)
        )
        self._runner = runner
        self._max_groups = runner.plan.max_sequences + max_queue  # Of each cache salt.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        self._arrived: deque[RequestGroup] = deque()
        self._unfinished: set[RequestGroup] = set()
        self._clear_prefix_cache = self.closed = False
        _loops.add(self)

    def submit(self, requests: Sequence[Request]) -> RequestGroup:
        self._reset_after_fork()
        self.refuse_callbacks()
        group = RequestGroup(requests)
        group.on_cancel, group.on_end = self._abort_if_worthwhile, self._unfinished.discard
        with self._lock:
            if self.closed:
                raise closed()
            if self._queue_is_full(group.cache_salt):
                raise QueueFullError(
                    f"{self._max_groups} calls are running or waiting already. Try again later, "
                    "give several inputs in one call, or raise max_queue."
                )
            if not requests:
                return group
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="llamaloom", daemon=True)
                thread.start()
                self._thread = thread
            self._arrived.append(group)
            self._unfinished.add(group)
        self.batch_scheduler.interrupt_long_prefill_for(group)
        return group

    @property
    def waiting(self) -> int:
        """The number of requests that are not running yet."""
        return max(
            0, sum(group.left for group in self._unfinished.copy()) - self.batch_scheduler.running
        )

    def refuse_callbacks(self) -> None:
        """Raise on the engine's own thread, where waiting for the loop would deadlock."""
        if threading.current_thread() is self._thread:
            raise InputError("A callback cannot run the model that called it. Use another model.")

    def forget(self) -> None:
        """Empty the prefix cache before the next step."""
        self._clear_prefix_cache = True

    def close(self) -> None:
        """Stop the loop and close the runner. Unfinished requests get an error."""
        if self._process != os.getpid():
            self._unfinished.clear()  # They are the parent's.
            self._reset_after_fork()
        with self._runner.machine.rpc_timeout():
            self._stop()

    def _queue_is_full(self, salt: Hashable) -> bool:
        groups, limit = self._unfinished, self._max_groups
        return len(groups) >= limit and sum(g.cache_salt == salt for g in groups.copy()) >= limit

    def _stop(self) -> None:
        with self._lock:
            self.closed, thread = True, self._thread
            if thread is None:
                return self._runner.close()
        self._runner.abort_flag.set(True)
        if thread is not threading.current_thread():
            thread.join()
        return None

    def _run(self) -> None:
        batch_scheduler = self.batch_scheduler
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():
                    return  # Ctrl-C came while it was being started.
                while self._arrived:
                    batch_scheduler.add(self._arrived.popleft())
                if self.closed:
                    batch_scheduler.fail_all(closed())
                    self._runner.close()
                if batch_scheduler.idle:
                    self._thread = None
                    return
            try:
                if self._clear_prefix_cache:
                    self._clear_prefix_cache = False
                    batch_scheduler.kv_cache_manager.prefix_cache.clear()
                self.executor.step()
            except BaseException as error:  # Or the callers would wait for ever.
                self.executor.fault = error
                batch_scheduler.fail_all(error)

    def _abort_if_worthwhile(self) -> None:
        """Abort the step in flight if most of it is for cancelled requests. The others rerun."""
        scheduled = self.executor.in_flight
        groups = {running: getattr(running.request, "group", None) for running in scheduled}
        wasted = sum(
            scheduled[running] for running, group in groups.items() if group and group.cancelled
        )
        if wasted and 2 * wasted >= sum(scheduled.values()):
            self._runner.abort_flag.set(True)

    def _reset_after_fork(self) -> None:
        if self._process == os.getpid():
            return
        if self._unfinished:
            raise forked()
        self._lock, self._thread, self._process = threading.Lock(), None, os.getpid()


@atexit.register
def _stop_all() -> None:
    """Close the loops at exit, before the interpreter frees memory that a step is using.

    Metal also aborts the process at exit if any of its memory is still in use.
    """
    for loop in list(_loops):
        local_gpus = any(not gpu.remote for gpu in loop._runner.machine.gpus)
        if (loop._thread or local_gpus) and loop._process == os.getpid():
            loop.close()
