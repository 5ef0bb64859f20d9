"""Times llama.cpp through its C API, with its own samplers. See `workers.Worker`."""

import json
import os
import sys
import time
from ctypes import byref, pointer
from typing import Any

import llama_cpp as c

BATCH = 512


class Peer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._quiet = c.llama_log_callback(lambda *_: None)
        c.llama_log_set(self._quiet, None)
        os.environ.update(settings["options"].get("environment", {}))
        on_gpu = settings["options"].get("gpu")
        # The GPU kit's llama.cpp has its GPU backend in a library of its own.
        if on_gpu and (backend := os.environ.get("GGML_BACKEND_PATH")):
            c.llama_cpp._lib.ggml_backend_load(os.fsencode(backend))
        c.llama_backend_init()
        loading = c.llama_model_default_params()
        loading.use_extra_bufts = settings["options"].get("repack", True)
        if on_gpu:
            if not c.llama_supports_gpu_offload():
                raise SystemExit("This llama.cpp finds no GPU.")
            loading.n_gpu_layers, loading.split_mode = 999, c.LLAMA_SPLIT_MODE_NONE
        model = c.llama_model_load_from_file(settings["path"].encode(), loading)
        self.vocabulary = c.llama_model_get_vocab(model)
        options = c.llama_context_default_params()
        options.n_ctx = settings["context"]
        options.n_batch = options.n_ubatch = BATCH
        options.n_threads = options.n_threads_batch = settings["threads"]
        options.flash_attn_type = int(settings["options"]["flash_attn"])
        options.type_k = options.type_v = settings["options"].get("cache", c.GGML_TYPE_F16)
        options.n_seq_max = settings["sequences"]
        self.context = c.llama_init_from_model(model, options)
        self.sampler = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        for stage in (
            c.llama_sampler_init_top_k(40),
            c.llama_sampler_init_top_p(0.95, 1),
            c.llama_sampler_init_min_p(0.05, 1),
            c.llama_sampler_init_temp(0.8),
            c.llama_sampler_init_dist(0),
        ):
            c.llama_sampler_chain_add(self.sampler, stage)
        self._held: list[int] = []

    def decode(self, tokens: list[int]) -> None:
        for start in range(0, len(tokens), BATCH):
            chunk = tokens[start : start + BATCH]
            array = (c.llama_token * len(chunk))(*chunk)
            if c.llama_decode(self.context, c.llama_batch_get_one(array, len(chunk))):
                raise SystemExit("llama_decode failed")

    def sample(self, row: int = -1) -> int:
        return int(c.llama_sampler_sample(self.sampler, self.context, row))

    def together(self, tokens: list[int], steps: int) -> float:
        """Continue a sequence from each token."""
        c.llama_memory_clear(c.llama_get_memory(self.context), False)
        batch = c.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for position in range(steps + 1):
            for row, token in enumerate(tokens):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            if c.llama_decode(self.context, batch):
                raise SystemExit("llama_decode failed")
            tokens = [self.sample(row) for row in range(len(tokens))]
            if position == 0:
                started = time.perf_counter()
        c.llama_batch_free(batch)
        return time.perf_counter() - started

    def constrained(self, prompt: list[int], grammar: str) -> float:
        """As llama.cpp's programs do: all tokens are checked only if the first choice fails."""
        self.rewind_to([])
        started = time.perf_counter()
        rules = c.llama_sampler_init_grammar(self.vocabulary, grammar.encode(), b"root")
        strict = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        c.llama_sampler_chain_add(strict, rules)
        c.llama_sampler_chain_add(strict, c.llama_sampler_clone(self.sampler))
        self.decode(prompt)
        while True:
            one = c.llama_token_data(token := self.sample(), 1, 0)
            c.llama_sampler_apply(
                rules, byref(c.llama_token_data_array(pointer(one), 1, -1, False))
            )
            if one.logit == 1:
                c.llama_sampler_accept(rules, token)
            else:
                token = c.llama_sampler_sample(strict, self.context, -1)
            if c.llama_vocab_is_eog(self.vocabulary, token):
                return time.perf_counter() - started
            self.decode([token])

    def rewind_to(self, tokens: list[int]) -> None:
        known = len(tokens) if tokens == self._held else 0
        c.llama_memory_seq_rm(c.llama_get_memory(self.context), 0, known, -1)
        self.decode(tokens[known:])
        self._held = tokens


def main() -> None:
    settings = json.loads(input())
    started = time.perf_counter()
    peer = Peer(settings)
    print(time.perf_counter() - started, flush=True)
    for line in sys.stdin:
        test = json.loads(line)
        if "grammar" in test:
            print(peer.constrained(test["tokens"], test["grammar"]), flush=True)
            continue
        if settings["sequences"] > 1:
            print(peer.together(test["tokens"], test["steps"]), flush=True)
            continue
        peer.rewind_to(test["before"])
        started = time.perf_counter()
        peer.decode(test["tokens"])
        if test["steps"]:
            c.llama_synchronize(peer.context)
            started = time.perf_counter()
            for _ in range(test["steps"]):
                peer.decode([peer.sample()])
        else:
            peer.sample()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
