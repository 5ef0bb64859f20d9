"""Runs llamaloom and llama.cpp in turn on the same files, and prints ratios with their spread."""

import argparse
import math

from llamaloom.ggml.library import VERSION
from llamaloom.plugins import installed_plugins
from llamaloom.plugins.backends import find_cpu

from . import (
    adapters,
    busy,
    depth,
    drafting,
    engine,
    footprint,
    machine,
    many_tools,
    mtp,
    overlap,
    pipelines,
    quality,
    quantizations,
    sampling,
    scale,
    serving,
    sharing,
    soak,
    speed,
    streaming,
    tokenizing,
    tools,
    vision,
    weight_types,
)
from .models import FAMILIES, LARGE, MEDIUM, RANDOM, SMALL, model_path

_PARTS = (
    "speed",
    "types",
    "depth",
    "busy",
    "streaming",
    "engine",
    "overlap",
    "serving",
    "sharing",
    "soak",
    "sampling",
    "many-tools",
    "tokenizing",
    "footprint",
    "scale",
    "quality",
    "quality-at-depth",
    "drafting",
    "mtp",
    "adapters",
    "vision",
    "pipelines",
    "records",
    "tools",
    "budgets",
    "agreement",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="|".join(_PARTS), help="default: all")
    add("-m", "--model", action="append", help="a GGUF file or REPO:QUANT, in place of the usual")
    add(
        "-d", "--depth", type=int, default=0, help="with -m or depth: tokens already in the context"
    )
    add("-s", "--sequences", type=int, default=1, help="with -m: sequences that generate together")
    add(
        "-q",
        "--quant",
        action="append",
        help="for types, budgets and agreement, in place of the usual",
    )
    add("-t", "--threads", type=int, default=2)
    add("-r", "--rounds", type=int, default=3)
    add("--ggml", action="store_true", help="also time us on ggml's kernels, flash on and off")
    arguments = parser.parse_args()
    parts, models, threads = arguments.parts or _PARTS, arguments.model, arguments.threads
    if unknown := set(parts) - set(_PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    if (arguments.sequences != 1 or (arguments.depth and parts != ["depth"])) and not models:
        parser.error("-d and -s need -m")
    if arguments.depth and arguments.sequences != 1:
        parser.error("-d and -s are not supported together")

    if arguments.quant and not {"types", "budgets", "agreement"} & set(parts):
        parser.error("-q is for the parts types, budgets and agreement")

    cases = [speed.Case(model, arguments.depth, arguments.sequences) for model in models or ()]
    _, backend, device = find_cpu(installed_plugins())
    print(f"{device.description} ({device.library}), {threads} threads, ggml {VERSION}")
    timed = (cases or speed.CASES) if "speed" in parts else []
    if "depth" in parts:
        timed = [*timed, *depth.cases([arguments.depth] if arguments.depth else depth.USUAL)]
    if timed:
        for case in timed:
            model_path(case.model)
        limits = machine.Limits(math.nan, math.nan)
        if kernels := backend.attention(device.features):
            limits = machine.measure(kernels.name, threads)
            print(
                f"{kernels.name} kernels. Limits: {limits.bandwidth / 1e9:.1f} GB/s, "
                f"{limits.integer / 1e9:.0f} billion multiply-adds a second"
            )
        rounds, ggml = arguments.rounds, arguments.ggml
        speed.report(timed, limits, threads=threads, rounds=rounds, ggml=ggml)
    if "types" in parts:
        kinds = arguments.quant or weight_types.USUAL
        weight_types.report(kinds, threads=threads, rounds=arguments.rounds)
    if "busy" in parts:
        busy.report((models or [SMALL])[0], threads=threads, rounds=arguments.rounds)
    if "streaming" in parts:
        streaming.report(threads=threads, rounds=arguments.rounds)
    if "engine" in parts:
        engine.report((models or [LARGE])[0], threads=threads, rounds=arguments.rounds)
    if "overlap" in parts:
        overlap.report(overlap.StandIn(), rounds=arguments.rounds)
    if "serving" in parts:
        loads = [(case.model, case.sequences) for case in cases] or [(LARGE, 8), (SMALL, 1)]
        serving.report(loads, threads=threads, rounds=arguments.rounds)
    if "sharing" in parts:
        sharing.report((models or [SMALL])[0], threads=threads)
    if "soak" in parts:
        soak.report((models or [SMALL])[0], threads=threads)
    if "sampling" in parts:
        sampling.report((models or [SMALL])[0], threads=threads, rounds=arguments.rounds)
    if "many-tools" in parts:
        many_tools.report((models or [SMALL])[0], rounds=arguments.rounds)
    if "tokenizing" in parts:
        tokenizing.report(list(map(str, map(model_path, models or ()))), rounds=arguments.rounds)
    if "footprint" in parts:
        footprint.report(models or [SMALL, LARGE], threads=threads, rounds=arguments.rounds)
    if "scale" in parts:
        scale.report(models or [SMALL], threads=threads, rounds=arguments.rounds)
    if "quality" in parts:
        usual = dict.fromkeys(
            [SMALL, MEDIUM, *(c.model for c in speed.CASES if c.model not in (RANDOM, *FAMILIES))]
        )
        quality.report(models or usual, threads=threads)
    if "quality-at-depth" in parts:
        quality.report_at_depth((models or [SMALL])[0], threads=threads)
    if "drafting" in parts:
        drafting.report((models or [LARGE])[0], threads=threads, rounds=arguments.rounds)
    if "mtp" in parts:
        mtp.report(threads=threads, rounds=arguments.rounds)
    if "adapters" in parts:
        adapters.report(models or [LARGE, SMALL], threads=threads, rounds=arguments.rounds)
    if "vision" in parts:
        vision.report(threads=threads, rounds=arguments.rounds)
    if "pipelines" in parts:
        model = (models or [pipelines.MODEL])[0]
        pipelines.report_speed(model, threads=threads, rounds=arguments.rounds)
    if "records" in parts:
        pipelines.report_memory(threads=threads)
    if "tools" in parts:
        tools.report(models or [MEDIUM], threads=threads, rounds=arguments.rounds)
    for model in models or [MEDIUM, LARGE]:
        quants = arguments.quant or quantizations.USUAL
        if "budgets" in parts:
            quantizations.report_budgets(model, quants, threads=threads)
        if "agreement" in parts:
            quantizations.report_agreement(model, quants, threads=threads)


main()
