"""Times one tokenizer on one text, ours or llama.cpp's. See `workers.Worker`.

Each test loads the vocabulary anew, so our cache of words starts empty.
"""

import json
import sys
import time
from pathlib import Path


def _ours(path: str, data: bytes) -> float:
    from llamaloom import Llama

    with Llama(path, vocab_only=True) as model:
        started = time.process_time()
        model.tokenize(data, add_bos=False, special=True)
        return time.process_time() - started


def _peer(path: str, data: bytes) -> float:
    import llama_cpp as c

    quiet = c.llama_log_callback(lambda *_: None)
    c.llama_log_set(quiet, None)
    options = c.llama_model_default_params()
    options.vocab_only = True
    model = c.llama_model_load_from_file(path.encode(), options)
    vocabulary, buffer = c.llama_model_get_vocab(model), (c.llama_token * (3 * len(data)))()
    started = time.process_time()
    if c.llama_tokenize(vocabulary, data, len(data), buffer, len(buffer), False, True) < 0:
        raise SystemExit("llama_tokenize failed")
    seconds = time.process_time() - started
    c.llama_model_free(model)
    return seconds


def main() -> None:
    measure = _peer if json.loads(input())["peer"] else _ours
    print(0, flush=True)
    for test in map(json.loads, sys.stdin):
        print(measure(test["vocabulary"], Path(test["text"]).read_bytes()), flush=True)


if __name__ == "__main__":
    main()
