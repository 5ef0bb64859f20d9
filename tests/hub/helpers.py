import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

REPO = "owner/model"
SLOW_IMPORTS = {"huggingface_hub", "gguf", "tqdm", "llamaloom.convert"}


def gguf_files(name, *, shards=1, note="first"):
    """The files of a model with one tensor in each, by their paths."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, "llama", split_max_tensors=1 if shards > 1 else 0)
        writer.add_name(f"{name} {note}")
        for number in range(shards):
            writer.add_tensor(f"tensor{number}", np.full(64, number, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*.gguf")}


def gguf_repo(*names):
    return {path: data for name in names for path, data in gguf_files(name).items()}


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def start_child(call):
    script = f"import sys; from llamaloom.hub import *; print({call}); print(*sys.modules)"
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def child_result(child):
    """The path that it got, and the modules that it imported."""
    output, _ = child.communicate()
    assert child.returncode == 0
    path, modules = output.splitlines()
    return Path(path), set(modules.split())
