"""Converts a checkpoint with llama.cpp's converter.

That needs its own version of the package gguf, so it runs in a forked process. It writes no
vocabulary, since it knows only published tokenizers.
"""

import json
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import gguf
import numpy as np

from tests.llama_source import source_folder
from tests.models import rewritten


def their_file(checkpoint, ours, *, mmproj=False, settings=None, mtp=False, **options):
    """An F32 file beside `ours`, with that one's vocabulary.

    `settings` are those of a published config.json that transformers does not write. `options`
    are the converter's, such as `fuse_qkv`.
    """
    bare = ours.with_name(f"bare-{ours.name}")
    arguments = source_folder(), checkpoint, bare, mmproj, settings or {}, mtp, options
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_convert, *arguments).result()
    fields = gguf.GGUFReader(ours).fields
    vocabulary = {name: one for name, one in fields.items() if name.startswith("tokenizer.")}
    path = ours.with_name(f"their-{ours.name}")
    return rewritten(bare, path, keys=vocabulary, tensors=_with_spare_rows(bare, ours))


def _with_spare_rows(theirs, ours):
    """It leaves out Gemma's embeddings beyond the tokenizer's, and our vocabulary has them."""
    name = "token_embd.weight"
    cut, whole = (
        next((t.data for t in gguf.GGUFReader(path).tensors if t.name == name), ())
        for path in (theirs, ours)
    )
    return {name: np.concatenate([cut, whole[len(cut) :]])} if 0 < len(cut) < len(whole) else {}


def _convert(source, checkpoint, output, mmproj, settings, mtp, options):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion
    import gguf
    import torch

    torch.set_num_threads(1)  # The parent's pool has no threads here.
    logging.disable(logging.WARNING)
    config = checkpoint / "config.json"
    saved = config.read_text()
    config.write_text(json.dumps(json.loads(saved) | settings))
    try:
        kind = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
        loaded = conversion.ModelBase.load_hparams(checkpoint, False)
        family = conversion.get_model_class(conversion.get_model_architecture(loaded, kind), mmproj)
        family.no_mtp = not mtp
        family._is_tokenizer_xlmroberta = lambda _: False
        model = family(checkpoint, gguf.LlamaFileType.ALL_F32, output, **options)
        # transformers drops some older settings that the converter needs.
        model.hparams = json.loads(config.read_text()) | model.hparams
        model.set_vocab = getattr(model, "impl", model).set_vocab = lambda: None
        model.write()
    finally:
        config.write_text(saved)
