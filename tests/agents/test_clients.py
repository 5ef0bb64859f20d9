"""Each client completes the task, through the real templates, grammar, parser, cache and server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaloom.memory import Batch
from tests.agents import task
from tests.agents.clients import CLIENTS, PAGE, PAGE_CONTEXT
from tests.agents.families import FAMILIES
from tests.agents.journal import Journal
from tests.agents.scripted import digest, install
from tests.docs import ROOT, arguments, commands
from tests.models import loaded
from tests.server import eventually, serving

pytestmark = pytest.mark.agents
CONTEXT = 20480
"""Less than the manual's, so that a few pages fill it."""


@pytest.fixture
def serve(family, model_of, tmp_path, monkeypatch):
    """Starts the manual's command, with the scripted model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").symlink_to(model_of(family))
    install(tmp_path)
    path = [str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")]
    settings = {
        "PYTHONPATH": os.pathsep.join(path),
        "SCRIPTED_FAMILY": family,
        "SCRIPTED_JOURNAL": str(tmp_path / "journal"),
    }
    _, *flags = arguments(commands(PAGE)[0])
    flags += ["--port", 8080, "--threads", 1]

    def start(*, context=CONTEXT, status=0, **env):
        return serving(*flags, "-c", context, env=settings | env, status=status)

    return start


def converse(client):
    for prompt, answer in (task.TASK, task.ANSWER), (task.QUESTION, task.SECOND_ANSWER):
        done = client.ask(prompt, resume=prompt == task.QUESTION)
        assert done.stdout.strip().split("\n")[-1] == answer, done.stdout + done.stderr
        assert done.returncode == 0, done.stderr


def was_refused(server):
    return server.metric("llamaloom:responses_total", status="400") > 0


def check_replies(journal, family):
    for one in journal.generations:
        assert one.ending.endswith(FAMILIES[family].openings)
        assert one.wanted.startswith(one.said), "the grammar changed a reply"
    assert any(task.SUMMARY in one.said for one in journal.generations)


def check_logits(path, generations):
    """Against runs from an empty cache, with no engine. One run serves all starts of its tokens."""
    unchecked = sorted(generations, key=lambda one: len(one.tokens))
    while unchecked:
        tokens, cold = unchecked[-1].tokens, {}
        starts = [one for one in unchecked if one.tokens == tokens[: len(one.tokens)]]
        wanted = {position for one in starts for position in one.logits}
        with loaded(path, n_ctx=CONTEXT, n_threads=1) as model:
            for first in range(0, len(tokens), 256):
                part = tokens[first : first + 256]
                positions = range(first, first + len(part))
                rows = [position - first for position in positions if position in wanted]
                logits = model.runner.run(Batch(part, positions, [0] * len(part), rows))
                cold |= {first + at: digest(row) for at, row in zip(rows, logits, strict=True)}
        for one in starts:
            assert one.logits == {position: cold[position] for position in one.logits}
            unchecked.remove(one)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_completes_the_task_across_a_kill(name, family, serve, book, tmp_path):
    """The server dies in the middle of a reply. The client tries again until another is up."""
    # Claude Code keeps more in reserve than this context can spare. So it keeps the manual's
    # figure, and compacts on the server's error. The others compact on the server's usage.
    overflows = name == "claude"
    client = CLIENTS[name](tmp_path, book, PAGE_CONTEXT if overflows else CONTEXT)
    with ThreadPoolExecutor(1) as pool:
        with serve(status=-signal.SIGKILL, SCRIPTED_LAST_THOUGHT="Page 3 is next.") as server:
            talk = pool.submit(converse, client)
            eventually(lambda: server.process.poll() or talk.done(), 600)
            assert not talk.done(), talk.exception()
        with serve() as server:
            talk.result()
            assert was_refused(server) == overflows
    journal = Journal(tmp_path / "journal")
    check_replies(journal, family)
    new = journal.new_tokens()
    print(f"{journal.computed} tokens were computed, and {new} were new")
    assert new <= journal.computed <= 1.05 * new
    check_logits(tmp_path / "model.gguf", journal.generations)


@pytest.mark.parametrize("family", ["glm"])
def test_claude_code_compacts_before_the_manuals_context_is_full(family, serve, book, tmp_path):
    with serve(context=PAGE_CONTEXT) as server:
        converse(CLIENTS["claude"](tmp_path, book, PAGE_CONTEXT))
        assert not was_refused(server)
    check_replies(Journal(tmp_path / "journal"), family)
