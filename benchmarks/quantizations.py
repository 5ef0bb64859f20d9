"""Our quantized files beside llama-quantize's, and `--target-size` beside the standard mixes."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from llamaloom import tools

from .models import as_quant, label, model_path
from .programs import peer_program
from .tool_files import held_out, matrix_path, scratch

USUAL = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")
# Two engines round activations differently. On 2 windows that alone moves a perplexity by 1%.
_AGREEMENT_CHUNKS, _BUDGET_CHUNKS = 32, 6


def report_agreement(model: str, quants: Iterable[str], *, threads: int) -> None:
    print(
        "\n| File | Tensors of the same type | Of the same bytes | Perplexity of ours in llama.cpp "
        "| Of llama-quantize's | Of ours in llamaloom |\n" + "|---" * 6 + "|"
    )
    source, matrix = model_path(as_quant(model, "F16")), matrix_path(model, threads)
    with scratch() as folder:
        ours, theirs, text = folder / "ours.gguf", folder / "theirs.gguf", folder / "both.txt"
        text.write_text("\n".join(held_out().values()), "utf-8")
        for quant in quants:
            tools.quantize(source, ours, quant, imatrix=matrix, threads=threads)
            _run_peer("quantize", "--imatrix", matrix, source, theirs, quant, threads)
            count, same_type, same_bytes = _count_alike(ours, theirs)
            base = _peers_perplexity(ours, text, threads)
            other = base if same_bytes == count else _peers_perplexity(theirs, text, threads)
            own = tools.perplexity(ours, text, chunks=_AGREEMENT_CHUNKS, n_threads=threads)
            print(
                f"| {label(as_quant(model, quant))} | {same_type} of {count} | {same_bytes} "
                f"| {base:.4f} | {other / base - 1:+.2%} | {own.perplexity / base - 1:+.2%} |",
                flush=True,
            )


def report_budgets(model: str, quants: Iterable[str], *, threads: int) -> None:
    texts = held_out()
    columns = "".join(f" KL on {name} | With a target size |" for name in texts)
    print(f"\n| Standard mix | MB |{columns}\n" + "|---" * (2 + 2 * len(texts)) + "|")
    source, matrix = model_path(as_quant(model, "F16")), matrix_path(model, threads)
    with scratch() as folder:
        path = folder / "model.gguf"
        for name, text in texts.items():
            tools.perplexity(
                source,
                text=text,
                chunks=_BUDGET_CHUNKS,
                save_logits=folder / name,
                n_threads=threads,
            )

        def divergences() -> list[float]:
            each = (
                tools.perplexity(path, base_logits=folder / n, n_threads=threads) for n in texts
            )
            return [result.divergence.mean for result in each if result.divergence]

        for quant in quants:
            size = tools.quantize(source, path, quant, imatrix=matrix, threads=threads).size
            standard = divergences()
            tools.quantize(source, path, target_size=size, imatrix=matrix, threads=threads)
            cells = "".join(
                f" {old:.4f} | {new:.4f} ({new / old - 1:+.0%}) |"
                for old, new in zip(standard, divergences(), strict=True)
            )
            print(f"| {label(as_quant(model, quant))} | {size / 1e6:.0f} |{cells}", flush=True)


def _count_alike(first: Path, second: Path) -> tuple[int, int, int]:
    ours, theirs = ({t.name: t for t in gguf.GGUFReader(path).tensors} for path in (first, second))
    pairs = [(ours[name], tensor) for name, tensor in theirs.items()]
    same_type = sum(a.tensor_type == b.tensor_type for a, b in pairs)
    return len(pairs), same_type, sum(np.array_equal(a.data, b.data) for a, b in pairs)


def _peers_perplexity(model: Path, text: Path, threads: int) -> float:
    flags = "-c", 512, "--chunks", _AGREEMENT_CHUNKS, "-t", threads, "--no-warmup"
    said = _run_peer("perplexity", "-m", model, "-f", text, *flags)
    return float(re.findall(r"PPL = (\S+)", said)[-1])


def _run_peer(tool: str, *arguments: object) -> str:
    command = map(str, [peer_program(f"llama-{tool}"), *arguments])
    return subprocess.check_output([*command], stderr=subprocess.STDOUT, errors="replace")
