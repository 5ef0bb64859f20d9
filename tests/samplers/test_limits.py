"""A costly constraint fails alone, and nothing of any constraint outlives its model."""

import contextlib
import gc
import math
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import pytest

from llamaloom import Engine
from llamaloom.engine.scheduling.time_slice import TimeSlice
from llamaloom.errors import ConstraintError, InputError
from llamaloom_samplers import parser_pool
from tests.samplers.helpers import Walk
from tests.tokenizers_.helpers import small_bpe

COSTLY = 'root ::= s{3000} "!"\ns ::= "a" | "a" s'
NESTED = 'root ::= "(" root ")" | [ab]'
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the limits need processes")


@pytest.fixture
def tokenizer(monkeypatch):
    monkeypatch.setattr(parser_pool, "TOKEN_SECONDS", 0.2)
    made = small_bpe(control=["<|im_end|>"], eos_token_id=257)
    yield made
    made.release()


def parser_processes():
    """The living ones that descend from this process, by the id of their group's leader."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            state, parent, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if state != "Z" and b"parser_process.py" in (folder / "cmdline").read_bytes():
                found[int(folder.name)] = int(parent), int(group)
        except OSError:
            continue
    leaders = {pid for pid, (parent, _) in found.items() if parent == os.getpid()}
    return {pid: group for pid, (_, group) in found.items() if group in leaders}


def test_a_costly_token_fails_its_answer_and_another_of_that_grammar_goes_on(tokenizer):
    grammar = COSTLY.replace("s{3000}", '"bc" [de] | "x" s{3000}')
    innocent, costly = Walk(tokenizer, grammar=grammar), Walk(tokenizer, grammar=grammar)
    innocent.history += tokenizer.encode("bc")
    before = innocent.allowed().ids.tolist()
    with pytest.raises(ConstraintError, match=r"one token takes over 0\.2 s of CPU time"):
        costly.accepts("xa")
    innocent.history += tokenizer.encode("e")
    assert before == tokenizer.encode("de") and innocent.allowed().ids.tolist() == [257]


def test_a_costly_compilation_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(parser_pool, "COMPILE_SECONDS", 0.001)
    rules = "".join(f"r{n}: /a{n}+/ r{n + 1}?\n" for n in range(3000))
    with pytest.raises(ConstraintError, match="compiling it takes over"):
        Walk(tokenizer, grammar=f'start: r0\n{rules}r3000: "b"')


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": "#" * 1_000_001},
        {"regex": "a" * 1_000_001},
        {"choices": [""] * 1_000_001},
        {"json_schema": {"const": "a" * 1_000_000}},
        {"samplers": "kt" * 33},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_past_its_size_is_refused(tiny_file, options):
    with Engine(tiny_file) as engine, pytest.raises(InputError, match=r"at most (1,000,000|64) "):
        engine.generate("a", **options)


def test_only_the_latest_grammars_keep_a_process_and_the_others_start_again(tokenizer):
    walks = [Walk(tokenizer, regex=f"a{{{n}}}[bc]") for n in range(1, 25)]
    assert len(tokenizer.derived(parser_pool.ParserPool)._running) <= 17
    assert all(walk.accepts("a" * n + "b") for n, walk in enumerate(walks, 1))


def test_a_query_keeps_its_process_only_while_someone_waits_for_it(tokenizer):
    pool = tokenizer.derived(parser_pool.ParserPool)
    compiling = pool.grammar('start: "a"', 1)
    compiling.wait(query := compiling.submit("problem"), 0)
    abandoned = Walk(tokenizer, grammar=COSTLY)
    assert not abandoned.guide.ready(0)
    costly = abandoned.guide._grammar
    del abandoned
    for n in range(18):
        Walk(tokenizer, regex=f"b{n}")
    assert compiling in pool._running and costly not in pool._running
    assert compiling.wait(query, math.inf) and query.result == ""


@linux_only
@pytest.mark.parametrize("delay", [0, 0.2], ids=["at once", "with the query unread"])
@pytest.mark.parametrize(
    "grammar", [NESTED, NESTED.replace("b", "c")], ids=["its own", "the forking one"]
)
def test_processes_that_something_killed_start_again(tokenizer, grammar, delay):
    others = parser_processes()
    walk = Walk(tokenizer, grammar=NESTED)
    walk.history += tokenizer.encode("((a")
    walk.allowed()
    [group] = set(parser_processes().values()) - set(others.values())
    os.killpg(group, signal.SIGSTOP)
    threading.Timer(delay, os.killpg, [group, signal.SIGKILL]).start()
    walk = Walk(tokenizer, grammar=grammar)
    walk.history += tokenizer.encode("((a))")
    assert walk.allowed().ids.tolist() == [257]


def test_a_forked_program_gets_processes_of_its_own(tokenizer):
    walk = Walk(tokenizer, grammar=NESTED)
    walk.history += tokenizer.encode("((")
    walk.allowed()
    if (child := os.fork()) == 0:
        try:
            os._exit(not (walk.accepts("(b)") and tokenizer.release() is None))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    walk.history += tokenizer.encode("a))")
    assert walk.allowed().ids.tolist() == [257]


def test_threads_serve_where_no_process_can_be_forked(tokenizer, monkeypatch):
    monkeypatch.setattr(parser_pool, "_ISOLATED", False)
    walk = Walk(tokenizer, grammar=NESTED)
    assert walk.accepts("((a))") and not walk.accepts("(a))")


@linux_only
def test_nothing_of_a_model_outlives_it(small_file):
    gc.collect()
    gc.disable()
    try:
        others = parser_processes().keys()
        with Engine(small_file, chat_template="chatml") as engine:
            engine.chat("a", grammar=NESTED, tools=[{"name": "f"}], max_tokens=2, dry_multiplier=1)
            assert len(parser_processes().keys() - others) == 2
        with contextlib.suppress(InputError):  # It must start no process on its way to that.
            engine.generate("a", regex="b")
        assert parser_processes().keys() <= others
        kept = weakref.ref(engine._model.tokenizer)
        del engine
        assert kept() is None
    finally:
        gc.enable()


def test_others_are_answered_while_a_costly_grammar_runs(small_file, monkeypatch):
    monkeypatch.setattr(parser_pool, "TOKEN_SECONDS", 3600)
    with Engine(small_file) as engine:
        costly = engine.stream("a", grammar=COSTLY, n=4)
        for options in {}, {"grammar": NESTED}:
            assert engine.generate("b", max_tokens=3, min_tokens=1, **options).tokens
    with pytest.raises(InputError, match="closed"):
        list(costly)


@pytest.mark.parametrize("lookup", [False, True])
def test_suspending_a_job_at_every_chance_changes_no_answer(any_file, monkeypatch, lookup):
    schema = {"properties": {"a_long_key": {"maxLength": 9}}, "required": ["a_long_key"]}
    requests = [{"dry_multiplier": 0.1}, {"regex": "(abc[de]){9}"}, {"json_schema": schema}]

    def answers():
        with Engine(any_file, lookup=lookup) as engine:
            return [engine.generate("a b a b", seed=1, max_tokens=40, **r).tokens for r in requests]

    expected = answers()
    monkeypatch.setattr(TimeSlice, "left", 0.0)
    assert answers() == expected
