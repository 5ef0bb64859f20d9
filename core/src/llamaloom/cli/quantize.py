"""Quantize a GGUF model, with llama-quantize's arguments, or to a size with --target-size."""

import argparse

from ..config import command_line
from ..convert.quantize.quant_types import QUANTS, is_quant
from ..errors import InputError
from ..tools.commands.convert import quantize
from . import flags, llama_flags, reports, tool_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"TYPE is one of {', '.join(QUANTS)}, or COPY."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, best in F16 or BF16")
    add("rest", nargs="*", metavar="[OUTPUT] TYPE [THREADS]", help="with --target-size, no TYPE")
    add("--target-size", metavar="SIZE", help="the best mix within this size, like 900M or 4.5G")
    add("--imatrix", metavar="PATH", help="an importance matrix, as GGUF or .dat")
    for kind, summary in ("include", "only for"), ("exclude", "not for"):
        summary = f"use the matrix {summary} the tensors with this in their names (may be repeated)"
        add(f"--{kind}-weights", action="append", metavar="TEXT", help=summary)
    add(
        "--tensor-type",
        action="append",
        default=[],
        metavar="PATTERN=TYPE",
        help="for the tensors whose names a regular expression is found in (may be repeated)",
    )
    add("--tensor-type-file", metavar="PATH", help="more of those, between spaces or line breaks")
    add("--output-tensor-type", metavar="TYPE", help="for the matrix that gives the logits")
    add("--token-embedding-type", metavar="TYPE", help="for the embeddings")
    add("--leave-output-tensor", action="store_true", help="keep the type of output.weight")
    add("--pure", action="store_true", help="one type for all matrices, and no mix")
    add("--allow-requantize", action="store_true", help="take a model that is quantized already")
    add("--keep-split", action="store_true", help="write the same shards as the model has")
    add(
        "--override-kv",
        dest="metadata",
        action=command_line.Override,
        metavar="KEY=TYPE:VALUE",
        help="set a metadata value; TYPE is int, float, bool or str",
    )
    add("--dry-run", action="store_true", help="show the types and the size, and write nothing")
    add("-t", "--threads", type=flags.count, metavar="N", help="(default: one for each core)")
    reports.add_json_flag(parser)
    tool_flags.add_plugin_flag(parser)
    llama_flags.tolerate(parser, "--max-buffer-size=", "only a few megabytes are held at a time")
    advice = "quantize keeps every layer. Prune the checkpoint, and convert that"
    llama_flags.refuse(parser, {advice: "--prune-layers="})


def execute(arguments: argparse.Namespace) -> int:
    given, rest = tool_flags.keywords(arguments, quantize), list(arguments.rest)
    # One word alone is more likely a mistyped quantization than an output with none.
    may_be_output = rest and (len(rest) > 1 or arguments.target_size or rest[0].endswith(".gguf"))
    if may_be_output and not (is_quant(rest[0]) or rest[0].upper() == "COPY"):
        given["output"] = rest.pop(0)
    if rest and not (arguments.target_size and rest[0].isdecimal()):
        given["quant"] = rest.pop(0)
    if rest:
        given["threads"] = rest.pop(0)
    if rest:
        raise InputError(f"{rest[0]!r} is one argument too many. Give MODEL [OUTPUT] TYPE.")

    pairs = list(arguments.tensor_type)
    if arguments.tensor_type_file:
        text = tool_flags.read_input(arguments.tensor_type_file, output=given.get("output"))
        pairs += text.split()
    types = given["tensor_types"] = {}
    for pair in pairs:
        pattern, _, kind = pair.rpartition("=")
        if not (pattern and kind):
            raise InputError(f"{pair!r:.80} is not PATTERN=TYPE, like attn_v=q8_0.")
        types.setdefault(pattern, kind)
    reports.print_written(quantize(**given), arguments)
    return 0
