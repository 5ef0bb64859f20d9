"""Starts the processes that follow a model's grammars, and sends them queries without waiting."""

import contextlib
import itertools
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections import OrderedDict, deque
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from llamaloom.errors import ConstraintError, InputError, PluginError
from llamaloom.hookspecs import Tokenizer

COMPILE_SECONDS, TOKEN_SECONDS = 10.0, 2.0
"""Of CPU time, so that a busy machine fails no grammar."""
MAX_MEMORY = 1 << 30
# A process whose query lasts for this share of its limit gives way to the model's threads.
_SLOW_SHARE, _SLOW_NICENESS = 0.05, 10
_MAX_IDLE = 16
_MAX_RESTARTS = 3  # For one query, of processes that ended before they had read it.
_MAX_RULES = 50_000
_SPARE_STACK, _STACK_PER_RULE = 16 << 20, 16 << 10  # llguidance takes about a quarter of that.
_WAIT_SECONDS = 0.005  # At a time, since other threads may want to send a query.
_ISOLATED = hasattr(os, "fork") and bool(sys.executable) and not getattr(sys, "frozen", False)
_numbers = itertools.count()


class ParserPool:
    """The compiled grammars of one vocabulary. Those of the latest answers are kept for reuse."""

    _launcher: "_Forker | _Threads | None"

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise ConstraintError("A constraint needs a model with a token that ends a text.")
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)  # It owns the pool.
        self.closed = False
        self._reset()

    def grammar(self, text: str, rules: int) -> "Grammar":
        """`rules` is how many rules and groups the text may have within one another."""
        self._survive_fork()
        with self._lock:
            if (grammar := self._grammars.get(text)) is None:
                grammar = self._grammars[text] = Grammar(self, text, rules)
            if grammar in self._running:
                self._running.move_to_end(grammar)
            return grammar

    def connect(self, grammar: "Grammar") -> Connection:
        """Start a process for a grammar, and stop those that have been idle for the longest."""
        self._survive_fork()
        with self._starting:
            ours, theirs = Pipe()
            self._launcher = self._launcher or (_Forker if _ISOLATED else _Threads)(self._tokenizer)
            try:
                self._launcher.launch(theirs, grammar.stack)
            except ConnectionError:  # Something has killed it.
                self._launcher = _Forker(self._tokenizer)
                self._launcher.launch(theirs, grammar.stack)
        with self._lock:
            self._running[grammar] = None
            for idle in [one for one in self._running if not one.in_use][:-_MAX_IDLE]:
                if idle.stop_if_idle():
                    del self._running[idle]
        return ours

    def encode(self, data: bytes) -> list[int]:
        return _encode(self._tokenizer, data)

    def close(self) -> None:
        self._survive_fork()
        self.closed = True
        with self._starting:
            if self._launcher:
                self._launcher.close()
        self._reset()

    def _survive_fork(self) -> None:
        if self._owner != os.getpid():  # The processes belong to the one that this forked from.
            self._reset()

    def _reset(self) -> None:
        self._owner, self._lock, self._starting = os.getpid(), threading.Lock(), threading.Lock()
        self._launcher = None
        self._grammars = weakref.WeakValueDictionary[str, Grammar]()
        self._running: OrderedDict[Grammar, None] = OrderedDict()


class Answer:
    """The tokens of one answer. A process is sent those that it does not have yet."""

    def __init__(self) -> None:
        self.number, self.tokens = next(_numbers), list[int]()


@dataclass(eq=False)
class Query:
    """A call of a method of `Parser`. If nothing refers to it by its turn, it is dropped."""

    method: str
    arguments: tuple[Any, ...]
    answer: Answer | None = None
    done: bool = False
    result: Any = None
    error: str = ""
    restarts: int = 0


class Grammar:
    """One grammar's process, which answers a query at a time. It starts again when it must."""

    def __init__(self, pool: ParserPool, text: str, rules: int) -> None:
        if rules > _MAX_RULES:
            raise ConstraintError(
                f"The constraint has over {_MAX_RULES:,} rules and groups. Simplify it."
            )
        self.stack = _SPARE_STACK + _STACK_PER_RULE * rules
        self.compiles: bool | None = None
        """None if that is not known yet."""
        self._pool, self._text, self._lock = weakref.ref(pool), text, threading.Lock()
        self._owner = os.getpid()
        self._connection: Connection | None = None
        self._queue: deque[weakref.ref[Query]] = deque()
        self._asked: weakref.ref[Query] | None = None  # The one that the process is working on.
        self._compiling = True  # Or else that query is about a token.
        self._started = self._answered = False  # Whether the process has greeted, and answered.
        self._task: int | None = None  # The system's id for the process, until it is found slow.
        self._slow_at = 0.0
        self._sent: dict[int, int] = {}  # How many tokens of each answer the process has.
        self._finished: deque[int] = deque()  # Finalizers append to it, on any thread.
        self._answers: weakref.WeakSet[Answer] = weakref.WeakSet()

    @property
    def in_use(self) -> bool:
        queries = [self._asked, *self._queue.copy()]
        return bool(self._answers) or any(query and query() for query in queries)

    def new_answer(self) -> Answer:
        answer = Answer()
        weakref.finalize(answer, self._finished.append, answer.number).atexit = False
        return answer

    def submit(self, method: str, *arguments: Any, answer: Answer | None = None) -> Query:
        query = Query(method, arguments, answer)
        self._queue.append(weakref.ref(query))
        return query

    def ask(self, method: str, *arguments: Any, answer: Answer | None = None) -> Any:
        self.wait(query := self.submit(method, *arguments, answer=answer), float("inf"))
        return query.result

    def wait(self, query: Query, deadline: float) -> bool:
        """Whether it was answered by that `time.monotonic()`. Whoever waits serves the queue."""
        while not query.done:
            seconds = min(max(deadline - time.monotonic(), 0), _WAIT_SECONDS)
            if self._lock.acquire(timeout=seconds):
                try:
                    self._exchange(seconds)
                finally:
                    self._lock.release()
            if not seconds:
                break
        if query.error:
            raise ConstraintError(f"The constraint cannot be enforced: {query.error}. Simplify it.")
        return query.done

    def stop_if_idle(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if idle := not self.in_use:
                self._stop()
            return idle
        finally:
            self._lock.release()

    def _exchange(self, seconds: float) -> None:
        if self._owner != os.getpid():
            self._owner = os.getpid()
            self._interrupt()
        try:
            if not self._asked:
                self._send_next()
            if self._asked and self._connection:
                self._receive(self._connection, seconds)
        except (EOFError, ConnectionError) as error:
            self._open_pool()
            # A socket is reset if it is closed with data unread.
            unread = not self._started or (self._answered and isinstance(error, ConnectionError))
            self._lose_process(blame_query=not unread)
        except OSError as error:
            self._interrupt()
            raise ConstraintError(f"The constraint's process cannot be started: {error}.") from None
        except BaseException:  # Such as Ctrl-C, after which half a message may be under way.
            self._interrupt()
            raise

    def _lose_process(self, *, blame_query: bool) -> None:
        query = self._asked() if self._asked else None
        if blame_query:
            work = "compiling it" if self._compiling else "one token"
            seconds = COMPILE_SECONDS if self._compiling else TOKEN_SECONDS
            self._settle(
                error=f"{work} takes over {seconds:g} s of CPU time or {MAX_MEMORY >> 30} GiB of "
                "memory"
            )
        elif query and query.restarts < _MAX_RESTARTS:
            query.restarts += 1
        else:
            self._settle(error="its process keeps ending, perhaps for want of memory")
        self._interrupt()

    def _receive(self, connection: Connection, seconds: float) -> None:
        if not connection.poll(seconds):
            if self._task and time.monotonic() > self._slow_at:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, self._task, _SLOW_NICENESS)
                self._task = None
            return
        kind, value = connection.recv()
        if kind == "encode":
            connection.send(self._open_pool().encode(value))
        elif kind == "task":
            self._task, self._started = value if _ISOLATED else None, True
        else:
            self._answered = True
            self._settle(**{kind: value})

    def _open_pool(self) -> ParserPool:
        if (pool := self._pool()) is None or pool.closed:
            raise InputError("The model is closed. Load it again.")
        return pool

    def _send_next(self) -> None:
        query = None
        while self._queue and not query:
            query = self._queue.popleft()()
        if not query:
            return
        self._asked, self._compiling = weakref.ref(query), not query.answer
        if self._connection:
            with contextlib.suppress(ConnectionError):  # It was killed while it was idle.
                self._send(query, self._connection)
                return
        self._sent.clear()
        self._task, self._started, self._answered = None, False, False
        self._connection = self._open_pool().connect(self)
        self._connection.send((self._text, COMPILE_SECONDS))
        self._send(query, self._connection)

    def _send(self, query: Query, connection: Connection) -> None:
        arguments, seconds = query.arguments, COMPILE_SECONDS
        if answer := query.answer:
            self._answers.add(answer)
            new = answer.tokens[self._sent.get(answer.number, 0) :]
            arguments, seconds = (answer.number, new, *arguments), TOKEN_SECONDS
            self._sent[answer.number] = len(answer.tokens)
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        for number in finished:
            self._sent.pop(number, None)
        self._slow_at = time.monotonic() + _SLOW_SHARE * seconds
        connection.send((query.method, arguments, seconds, finished))

    def _settle(self, *, result: Any = None, error: str = "") -> None:
        if self._asked and (query := self._asked()):
            query.result, query.error, query.done = result, error, True
        self._asked = None

    def _interrupt(self) -> None:
        """Give the process up. Another gets the query that it was working on."""
        if self._asked:
            self._queue.appendleft(self._asked)
        self._stop()

    def _stop(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._asked = self._task = None


class _Forker:
    """The process that holds the token trie, and forks one for each grammar."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._control, theirs = Pipe()
        script = Path(__file__).with_name("parser_process.py")
        with theirs:
            process = subprocess.Popen(
                [sys.executable, script, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it, and one signal ends its children.
            )
        self.close = weakref.finalize(self, _kill_group, process, os.getpid())
        try:
            self._control.send(_vocabulary(tokenizer))
            while (message := self._control.recv())[0] == "encode":
                self._control.send(_encode(tokenizer, message[1]))
        except (EOFError, ConnectionError):
            raise PluginError(
                f"The process for constraints did not start. Check that {sys.executable} is "
                "Python, and that it can import llguidance."
            ) from None

    def launch(self, connection: Connection, stack: int) -> None:
        with socket.socket(fileno=os.dup(self._control.fileno())) as control:
            control.setblocking(True)  # Whatever the program's default timeout is.
            sizes = struct.pack("<QQ", stack, MAX_MEMORY)
            socket.send_fds(control, [sizes], [connection.fileno()])
        connection.close()


class _Threads:
    """Runs the parsers on threads, with no limits, where no process can be forked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from .parser_process import make_trie

        self._trie = make_trie(*_vocabulary(tokenizer), lambda data: _encode(tokenizer, data))

    def launch(self, connection: Connection, stack: int) -> None:
        from .parser_process import start_serving

        start_serving(self._trie, connection, stack, lambda _: None)

    def close(self) -> None:
        """Each thread ends when its grammar's connection is closed."""


def _kill_group(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _encode(tokenizer: Tokenizer, data: bytes) -> list[int]:
    return tokenizer.encode_exactly(data.decode(errors="surrogateescape"))


def _vocabulary(tokenizer: Tokenizer) -> tuple[list[bytes], list[int], list[int]]:
    """Each token's bytes, the special tokens, and those that end a text."""
    pieces = list(map(tokenizer.piece, range(len(tokenizer.vocabulary.tokens))))
    special = sorted(tokenizer.control_tokens | tokenizer.end_tokens)
    for token in special:  # It gets the name by which a grammar in Lark may call it.
        spelling = tokenizer.piece(token, special=True)
        pieces[token] = spelling if re.fullmatch(rb"<[^<>\s]+>", spelling) else b"<[%d]>" % token
    return pieces, special, sorted(tokenizer.end_tokens)
