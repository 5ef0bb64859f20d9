"""What llama.cpp computes from a file. It runs in a process of its own, since it may abort."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelFileError
from .libraries import library
from .reference import SOURCE, Floats


def peer_rows(
    path: Path, tokens: list[int], *, context: int, embeddings: bool, exact: bool = False
) -> Floats:
    """As in `Sample.rows`. If `exact`, the KV cache is in F32."""
    command = [sys.executable, "-c", f"import {__name__} as peer; peer.main()"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.npy")
        request = json.dumps([str(output), str(path), tokens, context, embeddings, exact])
        done = subprocess.run(
            command, input=request, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            said = re.findall("(?im)^.*(?:error|assert|fail).*$", done.stderr)
            raise ModelFileError(f"It loads here, but llama.cpp cannot run {path}: {said[:3]}")
        rows: Floats = np.load(output)
    return rows


def main() -> None:
    output, path, *others = json.load(sys.stdin)
    np.save(output, _rows(Path(path), *others))


def _rows(path: Path, tokens: list[int], context: int, embeddings: bool, exact: bool) -> Floats:
    api = library("llama_cpp")
    api.llama_backend_init()
    with contextlib.ExitStack() as stack:
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not model:
            raise ModelFileError("It refuses the file.")
        stack.callback(api.llama_model_free, model)
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = context
        options.n_threads = options.n_threads_batch = 1
        if embeddings:
            options.embeddings, options.pooling_type = True, api.LLAMA_POOLING_TYPE_NONE
        if exact:
            options.type_k = options.type_v = api.GGML_TYPE_F32
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED  # It sums in F16.
        if not (session := api.llama_init_from_model(model, options)):
            raise ModelFileError("It makes no context.")
        stack.callback(api.llama_free, session)
        if (start := api.llama_model_decoder_start_token(model)) >= 0:
            _feed(api, api.llama_encode, session, tokens[:SOURCE])
            tokens = [start, *tokens[SOURCE:]]
        _feed(api, api.llama_decode, session, tokens)
        read = api.llama_get_embeddings_ith if embeddings else api.llama_get_logits_ith
        vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        width = api.llama_model_n_embd_out(model) if embeddings else vocabulary
        return np.array([read(session, row)[:width] for row in range(len(tokens))], np.float32)


def _feed(api: Any, function: Any, session: Any, tokens: list[int]) -> None:
    batch = api.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for row, token in enumerate(tokens):
        batch.token[row], batch.pos[row], batch.logits[row] = token, row, True
        batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
    status = function(session, batch)
    api.llama_batch_free(batch)
    if status:
        raise ModelFileError(f"llama.cpp failed on a batch, with status {status}.")
