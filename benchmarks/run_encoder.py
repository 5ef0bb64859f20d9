"""Times one image encoder on the first tiles of one image, ours or llama.cpp's.

See `workers.Worker`. A test may name a file to `save` the embeddings in.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from llamaloom.modelfile.images import read_image

Encode = Callable[[int], Any]
_IMAGE_CHUNK = 1
_LOG_ERROR = 4


class _Opaque(ctypes.Structure):
    """Room for settings that are passed on as they came."""

    _fields_ = (("words", c_size_t * 32),)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("use_gpu", c_bool),
        ("device", c_void_p),
        ("print_timings", c_bool),
        ("n_threads", c_int),
        ("markers", c_void_p * 2),
        ("flash_attn_type", c_int),
        ("warmup", c_bool),
        ("others", c_size_t * 16),
    )


class _Text(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("size", c_size_t), ("flags", c_bool * 2))


def _ours(*, mmproj: str, image: str, threads: int) -> Encode:
    from llamaloom.config.engine import EngineOptions
    from llamaloom.ggml.executor import AbortFlag
    from llamaloom.modelfile import ModelFile
    from llamaloom.plugins import installed_plugins
    from llamaloom.runtime.planning.devices import open_machine
    from llamaloom.runtime.planning.vision_plan import plan_encoder
    from llamaloom.runtime.vision_runner import VisionRunner

    options, pixels = EngineOptions(n_threads=threads, n_gpu_layers=0), read_image(image)
    plugins = installed_plugins()
    with ModelFile(mmproj) as file:
        planned = plan_encoder(file, plugins, open_machine(plugins, options), options)
        projector = VisionRunner(file, planned, AbortFlag())
    return lambda index: projector.encode(pixels, index)


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        os.write(2, text)


def _peer(
    *, library: str, model: str, mmproj: str, image: str, threads: int, flash: bool, width: int
) -> Encode:
    """`width` is that of all of a token's embeddings."""
    mtmd, pixels = ctypes.CDLL(library), read_image(image)

    def call(name: str, *arguments: Any, gives: Any = c_void_p) -> Any:
        function = getattr(mtmd, name)
        function.restype = gives
        if (result := function(*arguments)) is None and gives is c_void_p:
            raise SystemExit(f"{name} failed")
        return c_void_p(result) if gives is c_void_p else result

    quiet = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log_errors)
    for name in "llama_log_set", "mtmd_log_set":
        call(name, quiet, None, gives=None)
    usual = call("llama_model_default_params", gives=_Opaque)
    language = call("llama_model_load_from_file", model.encode(), usual)
    settings = call("mtmd_context_params_default", gives=_Settings)
    settings.n_threads, settings.flash_attn_type = threads, flash
    settings.use_gpu = settings.warmup = settings.print_timings = False
    context = call("mtmd_init_from_file", mmproj.encode(), language, settings)
    bitmap = call("mtmd_bitmap_init", *pixels.size, pixels.tobytes())
    marker, chunks = call("mtmd_default_marker", gives=c_char_p), call("mtmd_input_chunks_init")
    inputs = ctypes.byref(_Text(marker, len(marker))), ctypes.byref(bitmap), c_size_t(1)
    if call("mtmd_tokenize", context, chunks, *inputs, gives=c_int):
        raise SystemExit("mtmd_tokenize failed")
    count = call("mtmd_input_chunks_size", chunks, gives=c_size_t)
    parts = [call("mtmd_input_chunks_get", chunks, c_size_t(n)) for n in range(count)]
    tiles = [p for p in parts if call("mtmd_input_chunk_get_type", p, gives=c_int) == _IMAGE_CHUNK]

    def encode(index: int, _alive: object = quiet) -> Any:
        if call("mtmd_encode_chunk", context, tiles[index], gives=c_int):
            raise SystemExit("mtmd_encode_chunk failed")
        tokens = call("mtmd_input_chunk_get_n_tokens", tiles[index], gives=c_size_t)
        values = call("mtmd_get_output_embd", context, gives=POINTER(c_float))
        return np.ctypeslib.as_array(values, (tokens, width)).copy()

    return encode


def main() -> None:
    settings = json.loads(input())
    encode = _peer(**settings) if "library" in settings else _ours(**settings)
    encode(0)
    print(0, flush=True)
    for test in map(json.loads, sys.stdin):
        started = time.perf_counter()
        embeddings = [encode(index) for index in range(test["tiles"])]
        seconds = time.perf_counter() - started
        if "save" in test:
            np.save(test["save"], np.concatenate(embeddings))
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
