"""Tiny models without their random matrices, so that a GPU kit can carry them.

A skeleton is the GGUF file, compressed, with each such matrix filled with its standard deviation.
"""

import lzma
import shutil

import gguf
import numpy as np


def _large_tensors(path):
    tensors = gguf.GGUFReader(path, "r+").tensors
    return [t.data for t in tensors if t.data.dtype.kind == "f" and t.data.size >= 1024]


def save_skeleton(model, skeleton):
    copy = shutil.copy(model, model.with_suffix(".skeleton"))
    for values in _large_tensors(copy):
        # The others, such as Mamba's decay rates, are not noise around zero.
        if abs(values.mean()) < values.std() / 4:
            values[...] = values.std()
            values.flat[0] = np.nan  # Marks it.
    skeleton.write_bytes(lzma.compress(copy.read_bytes(), preset=1))


def restore_skeleton(skeleton, model):
    model.write_bytes(lzma.decompress(skeleton.read_bytes()))
    random = np.random.default_rng(0)
    for values in _large_tensors(model):
        if np.isnan(values.flat[0]):
            values[...] = random.normal(0, values.flat[1], values.shape)
    return model
