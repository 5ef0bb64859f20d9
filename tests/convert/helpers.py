import json

import gguf
import numpy as np

TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "It's 12345 o'clock, HE'LL say:  twice\n\n\tand/or 3.14!\r\n",
    "naïve café 日本語 🦙 CamelCaseWord",
    "trailing spaces   ",
]


class Converted:
    """A GGUF file as the gguf library reads it."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.fields = reader.fields
        self.keys = {name: field.contents() for name, field in reader.fields.items()}
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.types = {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}

    def values(self, name):
        tensor = self.tensors[name]
        return gguf.quants.dequantize(np.array(tensor.data), tensor.tensor_type)


def edit_json(path, *, without=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in (content | changes).items() if k not in without}))


def edit_tensors(folder, edit):
    from safetensors.numpy import load_file, save_file

    tensors = {name: np.array(t) for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
