"""The part of llama.cpp's C API that the drop-in has."""

import contextlib
import ctypes
import gc

import numpy as np
import pytest

from llamaloom import llama_cpp
from llamaloom.errors import InputError, LlamaloomWarning, UnsupportedError
from tests.checkpoints import relative_error
from tests.models import logits_of, random_tokens

KINDS = 0b111111
TEXTS = ["", " ", "Hello  world\n", "é中🦙 12345", "<s>a</s><|endoftext|>[CLS]", "a\0b"]


@pytest.fixture
def model(tiny_file):
    with llama_cpp.Llama(tiny_file, n_ctx=64, verbose=False) as model:
        yield model


def piece(api, vocab, token, size=512, lstrip=0, special=True):
    buffer = ctypes.create_string_buffer(size)
    count = api.llama_token_to_piece(vocab, token, buffer, size, lstrip, special)
    return count if count < 0 else buffer[:count]


def tokens_of(api, vocab, text, size=64, add=True, special=True):
    buffer = (api.llama_token * size)()
    count = api.llama_tokenize(vocab, text, len(text), buffer, size, add, special)
    return count if count < 0 else buffer[:count]


def batch_of(tokens, start, wanted):
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, i in wanted
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    return batch


def described(api, path):
    with contextlib.closing(api.Llama(str(path), vocab_only=True, verbose=False)) as model:
        vocab = api.llama_model_get_vocab(model.model)
        yield "ends", api.llama_vocab_bos(vocab), api.llama_vocab_eos(vocab)
        for token in range(api.llama_vocab_n_tokens(vocab)):
            yield token, api.llama_vocab_get_attr(vocab, token) & KINDS, piece(api, vocab, token)
            yield token, piece(api, vocab, token, 4, lstrip=2, special=False)
            yield token, api.llama_vocab_is_eog(vocab, token)
            yield token, api.llama_vocab_is_control(vocab, token)
        for text in TEXTS:
            for how in (64, True, True), (64, False, False), (2, False, True):
                yield text, how, tokens_of(api, vocab, text.encode(), *how)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "deepseek-coder", "bert-bge"])
def test_a_vocabulary_reads_as_in_llama_cpp_python(corpus, name):
    import llama_cpp as original

    path = corpus / "vocabs" / f"ggml-vocab-{name}.gguf"
    pairs = zip(described(llama_cpp, path), described(original, path), strict=True)
    # Here WordPiece's separator is also its EOS.
    known = [("ends", 101, 102), (102, True)] if name == "bert-bge" else []
    assert [ours for ours, theirs in pairs if ours != theirs][:10] == known


def test_pieces_spell_the_text_and_a_short_buffer_gives_the_negated_size(model):
    vocab = llama_cpp.llama_model_get_vocab(model.model)
    eos, tokens = llama_cpp.llama_vocab_eos(vocab), tokens_of(llama_cpp, vocab, b"The fox")
    assert b"".join(piece(llama_cpp, vocab, token) for token in tokens) == b"The fox"
    assert tokens_of(llama_cpp, vocab, b"The fox", size=1) == -len(tokens)
    assert [piece(llama_cpp, vocab, eos, size) for size in (9, 10)] == [-10, b"<|im_end|>"]
    assert piece(llama_cpp, vocab, eos, special=False) == b""
    assert llama_cpp.llama_token_get_attr(vocab, eos) == llama_cpp.LLAMA_TOKEN_ATTR_CONTROL


def test_what_would_corrupt_memory_in_c_is_refused(model):
    vocab, small = model.model, ctypes.create_string_buffer(1)
    for token, buffer in (1, small), (1, None), (1, bytes(99)), (320, small), (-1, small):
        with pytest.raises(InputError):
            llama_cpp.llama_token_to_piece(vocab, token, buffer, 99, 0, True)
    with pytest.raises(InputError, match="true length"):
        llama_cpp.llama_tokenize(vocab, b"a", 99, None, 0, False, False)


def test_native_code_tokenizes_through_a_pointer_until_the_model_is_gone(tiny_file):
    model = llama_cpp.Llama(tiny_file, vocab_only=True)
    native, vocab = llama_cpp.llama_cpp._lib.llama_tokenize, model.model
    buffer = (ctypes.c_int32 * 16)()
    count = native(vocab, b"The fox", 7, buffer, 16, True, False)
    assert buffer[:count] == model.tokenize(b"The fox")
    model.close()
    del model
    gc.collect()
    with pytest.warns(LlamaloomWarning, match="points to no model"):
        assert native(vocab, b"The fox", 7, buffer, 16, True, False) == 0


def test_decoding_gives_the_wanted_logits_and_goes_back(model, tiny_file):
    def check(tokens, start, wanted):
        assert llama_cpp.llama_decode(model.ctx, batch_of(tokens[start:], start, wanted)) == 0
        rows = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (len(wanted), 320))
        assert relative_error(rows, logits_of(tiny_file, tokens)[start:][wanted]) < 0.005

    tokens, memory = random_tokens(12), llama_cpp.llama_get_memory(model.ctx)
    check(tokens[:11], 0, [2, 3, 10])
    check(tokens, 11, [0])
    assert not llama_cpp.llama_memory_seq_rm(memory, -1, 2, 5)
    assert llama_cpp.llama_memory_seq_rm(memory, -1, 5, -1)
    check([*tokens[:5], 9, 8], 5, [0, 1])
    assert llama_cpp.llama_decode(model.ctx, batch_of([9] * 60, 7, [])) == 1
    with pytest.raises(InputError, match="count up from 7"):
        llama_cpp.llama_decode(model.ctx, batch_of([9], 3, [0]))
    (other := batch_of([9], 7, [0])).seq_id[0][0] = 1
    with pytest.raises(UnsupportedError, match="sequence 0"):
        llama_cpp.llama_decode(model.ctx, other)
