"""A plugin whose sampler makes any model want the task's replies. The grammar has the last word.

It keeps a journal of each choice and of how many tokens each step computes, which outlives a kill.
"""

import hashlib
import json
import os
import signal
import uuid

import numpy as np

from llamaloom.errors import InputError
from llamaloom.hookspecs import Candidates, Sampler, Spec, hookimpl
from llamaloom.runtime.runner import ModelRunner
from tests.agents.families import FAMILIES, Reply
from tests.agents.task import reply_to

LLAMALOOM_CONTRACT = 2
_changed = []
"""Replies that the grammar changed. The task ends at the first."""


def install(folder):
    """Make it a distribution in this folder of the path."""
    (info := folder / "scripted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[llamaloom]\nscripted = {__name__}\n")


def digest(logits):
    return hashlib.sha256(logits.tobytes()).hexdigest()


def _note(**entry):
    with open(os.environ["SCRIPTED_JOURNAL"], "a") as journal:
        print(json.dumps(entry), file=journal)


@hookimpl
def llamaloom_samplers():
    return [Spec("scripted", f"{__name__}:Scripted")]


def _counting(step):
    def counted(runner, batch, *arguments, **options):
        _note(computed=len(batch.tokens))
        return step(runner, batch, *arguments, **options)

    return counted


if "SCRIPTED_JOURNAL" in os.environ:  # The server's own count is under test too.
    ModelRunner._step = _counting(ModelRunner._step)


class Scripted(Sampler):
    order = 0

    def start(self, context):
        tokenizer, history = context.tokenizer, context.history
        request, start, noted = uuid.uuid4().hex, len(history), 0

        def text(tokens):
            pieces = (tokenizer.piece(token, special=True) for token in tokens)
            return b"".join(pieces).decode(errors="replace")

        prompt = text(history)
        reply = Reply("I give up.", "My reply was changed.") if _changed else reply_to(prompt)
        wanted = FAMILIES[os.environ["SCRIPTED_FAMILY"]].write(reply, prompt)
        dies = reply.thought == os.environ.get("SCRIPTED_LAST_THOUGHT")

        def steer(candidates):
            nonlocal noted
            if not noted:
                _note(request=request, ending=prompt[-50:], wanted=wanted)
            said, logits = text(history[start:]), digest(candidates.logits)
            _note(request=request, tokens=history[noted:], logits=logits, said=said)
            noted = len(history)
            if dies and len(said) > len(wanted) / 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if not wanted.startswith(said):  # The client would try again for minutes.
                _changed.append(said)
                raise InputError(f"The model wanted {wanted!r}, and had to say {said!r}.")
            token = tokenizer.encode(wanted[len(said) :], special=True)[0]
            return Candidates(
                candidates.ids, candidates.logits + 1e4 * np.float32(candidates.ids == token)
            )

        return steer
