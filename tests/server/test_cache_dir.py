"""`--cache-dir` on the command line, across kills and API keys."""

import json
import signal
import sys

import httpx2
import pytest

from tests.architectures.families import prepared
from tests.cli import llamaloom
from tests.models import random_tokens
from tests.pipeline import SAMPLED, write_pipeline
from tests.server import eventually, serving

COUNTING = """
import os, runpy, signal
from llamaloom.engine.step_executor import StepExecutor

execute, record, computed = StepExecutor.execute, StepExecutor._record, 0

def executing(self, output):
    for running in output.num_scheduled_tokens:
        if scope := running.request.disk_scope:
            scope.folder.writer.flush()  # A real model's step outlasts a write, and these do not.
    execute(self, output)

def recording(self, step, *more, **named):
    global computed
    computed += len(step.batch.tokens)
    with open(os.environ["STEPS"], "a") as file:
        print(len(step.batch.tokens), file=file)
    if computed >= int(os.environ["KILL_AFTER"]):
        os.kill(os.getpid(), signal.SIGKILL)
    record(self, step, *more, **named)

StepExecutor.execute, StepExecutor._record = executing, recording
runpy.run_module("llamaloom", run_name="__main__")
"""
"""The server, which notes each step's tokens, and is killed before a step's results are used."""
OPENING, RESULT, REPLY, TURNS = 5000, 300, 30, 5
NEW_TOKENS = OPENING + (TURNS - 1) * RESULT + TURNS * REPLY


def complete(server, prompt, **headers):
    options = {"n_predict": REPLY, "temperature": 0, "ignore_eos": True, "n_probs": 5}
    return server.ok("/completion", headers, prompt=prompt, return_tokens=True, **options)


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma3"])
def test_a_task_survives_two_kills_with_no_bit_changed(family, tmp_path, own_products):
    _, path = prepared(family, tmp_path, max_position_embeddings=8192)
    flags = "-m", path, "-c", 8192, "-ub", 128, "--no-lookup"
    prompts, answers = [random_tokens(OPENING)], []
    # In the first prompt, and in a later turn's reply.
    for kill_after in 2500, 2915, 1 << 30:
        env = {"STEPS": str(tmp_path / "steps"), "KILL_AFTER": str(kill_after)}
        command, status = (
            [sys.executable, "-c", COUNTING],
            0 if kill_after > 8192 else -signal.SIGKILL,
        )
        cache = "--cache-dir", tmp_path / "cache"
        with serving(*flags, *cache, env=env, command=command, status=status) as server:
            try:
                while len(answers) < TURNS:
                    answers.append(answer := complete(server, prompts[-1]))
                    result = random_tokens(RESULT, seed=len(answers))
                    prompts.append(prompts[-1] + answer["tokens"] + result)
            except httpx2.TransportError:
                server.process.wait()
    computed = sum(map(int, (tmp_path / "steps").read_text().split()))
    assert NEW_TOKENS - 1 <= computed <= 1.05 * NEW_TOKENS
    with serving(*flags, "--no-cache-prompt") as cold:
        for prompt, answer in zip(prompts[:TURNS], answers, strict=True):
            expected = complete(cold, prompt)["completion_probabilities"]
            assert answer["completion_probabilities"] == expected


def test_each_key_and_each_model_has_its_own_pages(tiny_file, hybrid_file, tmp_path):
    (config := tmp_path / "models.toml").write_text(
        f"[models.dense]\nsource = '{tiny_file}'\n[models.hybrid]\nsource = '{hybrid_file}'"
    )
    flags = "--config", config, "--cache-dir", tmp_path / "cache", "--api-key", "one,two"

    def cached(server, key, model, **more):
        body = {"model": model, "prompt": random_tokens(90), "n_predict": 1} | more
        return server.ok("/completion", {"X-API-Key": key}, **body)["timings"]["cache_n"]

    with serving(*flags) as server:
        assert cached(server, "one", "dense") == cached(server, "two", "hybrid") == 0
        assert cached(server, "two", "dense", cache_prompt=False) == 0
    with serving(*flags) as server:
        found = [
            cached(server, key, model) for key in ("one", "two") for model in ("dense", "hybrid")
        ]
        for key, model in ("one", "dense"), ("two", "hybrid"):
            assert cached(server, key, model, id_slot=3) == 89
            server.ok("/slots/3?action=erase", {"X-API-Key": key}, model=model)
            assert cached(server, key, model) == 0
    assert found == [89, 0, 0, 89]


def test_run_and_pipeline_leave_their_prompts_for_the_server_which_logs_that(tiny_file, tmp_path):
    flags = "--cache-dir", tmp_path / "cache"
    asked, listed = "secret fox " * 8, "lazy dog " * 8
    run = llamaloom("run", "-m", tiny_file, "-no-cnv", "-p", asked, "-n", 2, *flags)
    job, row = write_pipeline(tmp_path, SAMPLED, tiny_file), json.dumps({"text": listed})
    piped = llamaloom("pipeline", job, *flags, stdin=row.encode())
    assert run.returncode == piped.returncode == 0
    with serving("-m", tiny_file, "-v", *flags) as server:
        for prompt in asked, f"The {listed}":
            usage = server.ok("/v1/completions", prompt=prompt, max_tokens=1)["usage"]
            total = usage["prompt_tokens"]
            line = f"prompt of {total} tokens: {total - 1} cached, 1 to compute."
            eventually(lambda line=line: line in server.log)
    assert "from the disk cache or a state" in server.log and "secret" not in server.log
