"""Runs each page's examples in a folder that has the files they name: commands, and then Python."""

import contextlib
import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from llamaloom import tools
from llamaloom.hub import fetch_model
from tests.adapters import make_peft_adapter
from tests.docs import PAGES, ROOT, arguments, blocks, commands
from tests.server import serving

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = "\n".join(pydoc_data.topics.topics.values())
SLOW = {"adapters", "devices", "drafting", "pipelines", "tokenizers", "usage", "vision"}
"""These download larger models, or work for minutes."""
ELSEWHERE = re.compile(r"--ray|--rpc|rpc-worker|--mcp-config|--mmproj|check-family|loom (rm|ps)")
"""These need other machines or programs, or would empty the real cache."""
PRELUDE = "import pydantic\nfrom llamaloom import Engine\n"


def block_of(name, number=0):
    return blocks(ROOT / "docs" / f"{name}.md", "toml")[number]


def adapter(path, base, seed=0):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(base, allow_patterns=["*.json", "model.safetensors"]))
    make_peft_adapter(folder, checkpoint := path.with_suffix(""), seed=seed, strength=0.02)
    if path.suffix:
        tools.convert_adapter(checkpoint, path, base=folder)


def model(name):
    return lambda path: path.symlink_to(fetch_model(name))


def text(content):
    return lambda path: path.write_text(content)


FILES = {
    "model.gguf": model(SMALL),
    "book.txt": text(MANUAL[:2000]),
    "documents.txt": text("Berlin is in Germany.\nCats purr.\n"),
    "models.toml": lambda path: path.write_text(block_of("models-toml")),
    "photo.jpg": lambda path: Image.new("RGB", (64, 48), "red").save(path),
    "report.txt": text("Sales rose in May, and fell in June."),
    "reviews.csv": lambda path: shutil.copy(ROOT / "examples/pipelines/reviews.csv", path),
    "reviews.toml": lambda path: path.write_text(block_of("pipelines")),
    "sentences.txt": text("A dog barks.\nIt is raining.\n"),
    "llama-2.gguf": model(SMALL),
    "formal.gguf": lambda path: adapter(path, SMALL, 1),
    "french.gguf": lambda path: adapter(path, SMALL, 2),
}
ON_ONE_PAGE = {
    "adapters": {
        "base.gguf": model(SMALL),
        "glad.gguf": lambda path: tools.control_vector(SMALL, ["I am glad."], ["I am sad."], path),
    },
    "usage": {"minilm.gguf": model("sentence-transformers/all-MiniLM-L6-v2:F16")},
}


def cases():
    for page in PAGES:
        runnable = [command for command in commands(page) if not ELSEWHERE.search(command)]
        # tests/tools runs that page, on a tiny model.
        if page.stem != "tools" and (runnable or blocks(page, "python")):
            marks = [pytest.mark.docs] if page.stem in SLOW else []
            yield pytest.param(page, runnable, id=page.stem, marks=marks)


def run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # A model that is given no end may write until its context is full.
    env = os.environ | {"PATH": path, "LLAMA_ARG_N_PREDICT": "16"}
    # A command that would chat on a terminal gets its prompt from here.
    done = subprocess.run(command, input="Hello", capture_output=True, text=True, env=env)
    assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"


@pytest.mark.parametrize(("page", "lines"), list(cases()))
def test_a_pages_examples_run(page, lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(blocks(page, "python"))
    named = set(re.findall(r"[\w.-]+", " ".join([*lines, script])))
    files = {name: make for name, make in FILES.items() if name in named}
    for name, make in (files | ON_ONE_PAGE.get(page.stem, {})).items():
        make(tmp_path / name)
    with contextlib.ExitStack() as stack:
        for line in lines:
            if (words := arguments(line))[0] == "serve":
                server = stack.enter_context(serving(*words[1:]))
                script = script.replace("http://127.0.0.1:8080", server.url)
            else:
                run("bash", "-o", "pipefail", "-c", line)
        if script:
            # A page that opens no engine goes on from the README's.
            opens = re.search(r"\bengine\.", script) and "Engine(" not in script
            run(
                sys.executable,
                "-c",
                PRELUDE + f"engine = Engine({SMALL!r})\n" * bool(opens) + script,
            )
