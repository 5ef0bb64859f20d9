"""The logits of llama.cpp's draft heads. It runs in a process of its own, since it may abort."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

import numpy as np


def their_drafts(model, prompt, following, *, head=None, shares_cache=False):
    """A row for each of `following`, which stand for the sampled token and then the drafts."""
    output = model.with_suffix(".npy")
    paths = str(output), str(model), head and str(head)
    request = json.dumps([*paths, prompt, following, shares_cache])
    done = subprocess.run([sys.executable, "-P", __file__, request], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]
    return np.load(output)


def _drafts(path, head, prompt, following, shares_cache):
    import llama_cpp.llama_cpp as api

    def call(name, result, *arguments):
        function = api._lib[f"llama_{name}"]
        function.restype = result
        return function(*arguments)

    def floats(name, count, *arguments):
        pointer = call(name, ctypes.POINTER(ctypes.c_float), *arguments)
        return np.ctypeslib.as_array(pointer, (count,)).copy()

    def load(file):
        options = api.llama_model_default_params()
        options.load_mtp = True
        return api.llama_model_load_from_file(file.encode(), options) or sys.exit("No model.")

    def start(model, **settings):
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = 256
        options.n_threads = options.n_threads_batch = 1
        options.type_k = options.type_v = api.GGML_TYPE_F32
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        for name, value in settings.items():
            setattr(options, name, value)
        session = ctypes.c_void_p(api.llama_init_from_model(model, options) or sys.exit("Failed."))
        call("set_embeddings_nextn", None, session, True, bool(settings))
        return session

    def run(session, tokens, first, states=None, *, encode=False):
        batch = api.llama_batch_ext_init(session)
        for row, token in enumerate(tokens):
            if states is not None:
                data = states[row].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                state = api.llama_embd(data, 1, len(states[row]))
            if encode:
                api.llama_batch_ext_add_embd(batch, 0, state)
            else:
                api.llama_batch_ext_add_token(batch, 0, token)
            if states is not None and not encode:
                give = "token" if layers else "state"
                assert getattr(api, f"llama_batch_ext_set_embd_{give}")(batch, row, state)
            api.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(*[first + row] * 4))
            api.llama_batch_ext_set_output_logits(batch, row, True)
        assert api.llama_process(session, 0 if encode else 1, batch) == 0

    def states_of(session, count):
        return [floats("get_embeddings_nextn_ith", size, session, row) for row in range(count)]

    api.llama_backend_init()
    model, count = load(path), len(prompt)
    drafter = load(head) if head else model
    address, size = ctypes.c_void_p(drafter), api.llama_model_n_embd_out(drafter)
    ids = call("model_target_layer_ids", ctypes.POINTER(ctypes.c_int32), address)
    layers = [ids[n] for n in range(call("model_target_layer_ids_n", ctypes.c_int32, address))]
    target = start(model)
    draft = start(
        drafter,
        ctx_type=0 if layers else 1,
        ctx_other=target.value if layers or shares_cache else None,
    )
    for layer in layers:
        call("set_embeddings_layer_inp", None, target, layer, True)
    run(target, prompt, 0)
    if layers:
        total = count * api.llama_model_n_embd(model)
        taps = [floats("get_embeddings_layer_inp", total, target, layer) for layer in layers]
        run(draft, prompt, 0, np.hstack([tap.reshape(count, -1) for tap in taps]), encode=True)
    states = [np.zeros(size, np.float32), *states_of(draft if layers else target, count)]
    if not shares_cache:
        run(draft, prompt, 0, states)
    rows, vocabulary = [], api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    for step, token in enumerate(following):
        run(draft, [token], count if shares_cache else count + step, states[-1:])
        rows.append(floats("get_logits_ith", vocabulary, draft, 0))
        states = states_of(draft, 1)
    return np.array(rows)


if __name__ == "__main__":
    output, *others = json.loads(sys.argv[1])
    np.save(Path(output), _drafts(*others))
