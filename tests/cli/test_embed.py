import json

import numpy as np
import pytest

from llamaloom import Engine
from tests.checkpoints import save_bert
from tests.cli import llamaloom


def test_each_line_gets_its_vector_in_each_format(minilm):
    with Engine(minilm) as engine:
        expected = engine.embed(["Café", "", "A dog"])

    def embed(form):
        text = "Café\r\n\r\nA dog\r\n".encode("utf-8-sig")
        return llamaloom("embed", "-m", minilm, "--embd-output-format", form, stdin=text).stdout

    assert np.loadtxt(embed("raw").splitlines()) == pytest.approx(expected, abs=1e-6)
    assert np.array(json.loads(embed("array"))) == pytest.approx(expected, abs=1e-6)
    assert json.loads(embed("json"))["data"][2]["embedding"] == pytest.approx(expected[2], abs=1e-6)


def test_a_query_gives_a_score_for_each_text(tmp_path):
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    done = llamaloom("embed", "-m", tmp_path, "--query", "fox", "-p", "a", "-p", "b")
    with Engine(tmp_path) as engine:
        assert list(map(float, done.stdout.split())) == pytest.approx(
            engine.rerank("fox", ["a", "b"])
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed"], "There is no text"),
        (["embed", "-p", "a " * 600], "602 tokens, but the context holds 512"),
        (["embed", "-p", "a", "--pooling", "rank"], "cannot rank"),
        (["run", "-p", "a"], "cannot generate"),
    ],
)
def test_what_cannot_be_done_says_why(minilm, arguments, message):
    done = llamaloom(*arguments, "-m", minilm)
    assert (done.returncode, done.stdout, message in done.stderr) == (1, "", True)
