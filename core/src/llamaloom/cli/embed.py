"""Turn texts into vectors, or with --query score them. Each line of the input is one text."""

import argparse
import json
from typing import Any

import numpy as np

from ..api import Engine
from ..api.openai.responses import embedding_list
from ..config import command_line
from ..config.options import LoadOptions
from ..engine.requests.pooling_request import POOLINGS
from ..errors import InputError
from ..system.text import read_text_or_pipe
from . import flags, llama_flags, prompts

_NORMS = {-1: None, 1: 1, 2: 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("-p", "--prompt", action="append", metavar="TEXT", help="the texts (may be repeated)")
    add("-f", "--file", metavar="PATH", help="read them from a file; the default is standard input")
    add("--embd-separator", metavar="TEXT", default="\n", help="what parts them (default: a line)")
    add("--pooling", choices=POOLINGS, help="(default: the model's, or else mean)")
    add(
        "--embd-normalize",
        type=int,
        choices=list(_NORMS),
        help="-1 for none, 1 for the taxicab norm, 2 for unit length (default: 2)",
    )
    add("--query", metavar="TEXT", help="with a reranking model: score each text against this")
    add("--truncate", action="store_true", help="cut long texts as sentence-transformers does")
    add(
        "--embd-output-format",
        choices=["raw", "array", "json"],
        default="raw",
        help="a line of numbers for each vector, one JSON array, or OpenAI's shape (default: raw)",
    )
    command_line.add_options(parser, "loading", [LoadOptions], skip=("max_queue",))
    flags.add_hub_flags(parser)
    advice = "Give the query with --query, and the documents as the texts"
    llama_flags.refuse(parser, {advice: "--cls-separator="})
    llama_flags.add_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.query is not None and (arguments.pooling or arguments.embd_normalize):
        raise InputError("--query gives scores, which are neither pooled nor normalized.")
    texts = _texts(arguments)
    path = flags.find_model(arguments, path=arguments.model, repo=arguments.hf_repo)
    with Engine(path, **command_line.given_options(arguments, [LoadOptions])) as engine:
        if arguments.query is not None:
            scores = engine.rerank(arguments.query, texts, truncate=arguments.truncate)
            vectors = list(scores.reshape(len(texts), -1))
        else:
            norm = _NORMS[arguments.embd_normalize or 2]
            options = {"pooling": arguments.pooling, "truncate": arguments.truncate}
            vectors = list(engine.embed(texts, normalize=norm == 2, **options))
            if norm == 1:
                vectors = [v / np.abs(v).sum(-1, keepdims=True).clip(1e-12) for v in vectors]
    _write(vectors, arguments.embd_output_format)
    return 0


def _texts(arguments: argparse.Namespace) -> list[str]:
    """A blank line between texts is one too, so that the output's lines match the input's."""
    given = list(arguments.prompt or ())
    if arguments.file or not (given or prompts.at_terminal()):
        given.append(read_text_or_pipe(arguments.file or "-").rstrip("\n"))
    if not any(given):
        raise InputError("There is no text. Give some with -p, -f or a pipe.")
    separator = arguments.embd_separator
    return [text for one in given for text in (one.split(separator) if separator else [one])]


def _write(vectors: list[Any], form: str) -> None:
    if form == "raw":
        for index, vector in enumerate(vectors):
            if index and vector.ndim == 2:
                print()
            for row in np.atleast_2d(vector):
                print(" ".join(f"{value:.8g}" for value in row.tolist()))
    elif form == "array":
        print(json.dumps([vector.tolist() for vector in vectors]))
    else:
        print(json.dumps(embedding_list(vectors)))
