"""The files that the benchmarks run."""

from pathlib import Path

from llamaloom.hub import fetch_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"


def model_path(model: str) -> Path:
    return Path(model) if Path(model).is_file() else fetch_model(model, progress=True)


def label(model: str) -> str:
    return Path(model).name.replace("-Instruct", "").replace(":", " ")
