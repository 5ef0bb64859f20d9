"""The vocabulary functions of llama.cpp's C API, on our tokenizers and ctypes' buffers."""

import contextlib
import ctypes
from types import SimpleNamespace
from typing import Any

from ..errors import InputError, LlamaloomError, warn
from ..hookspecs import Tokenizer
from ..modelfile import TokenKind
from ._handles import dereference

__all__ = [
    "LLAMA_TOKEN_ATTR_BYTE",
    "LLAMA_TOKEN_ATTR_CONTROL",
    "LLAMA_TOKEN_ATTR_NORMAL",
    "LLAMA_TOKEN_ATTR_UNDEFINED",
    "LLAMA_TOKEN_ATTR_UNKNOWN",
    "LLAMA_TOKEN_ATTR_UNUSED",
    "LLAMA_TOKEN_ATTR_USER_DEFINED",
    "LLAMA_TOKEN_NULL",
    "llama_model_get_vocab",
    "llama_token",
    "llama_token_get_attr",
    "llama_token_to_piece",
    "llama_tokenize",
    "llama_vocab_bos",
    "llama_vocab_eos",
    "llama_vocab_get_attr",
    "llama_vocab_is_control",
    "llama_vocab_is_eog",
    "llama_vocab_n_tokens",
    "llama_vocab_p",
]

llama_vocab_p = int
llama_token = ctypes.c_int32

LLAMA_TOKEN_NULL = -1

LLAMA_TOKEN_ATTR_UNDEFINED = 0
LLAMA_TOKEN_ATTR_UNKNOWN = 1
LLAMA_TOKEN_ATTR_UNUSED = 2
LLAMA_TOKEN_ATTR_NORMAL = 4
LLAMA_TOKEN_ATTR_CONTROL = 8
LLAMA_TOKEN_ATTR_USER_DEFINED = 16
LLAMA_TOKEN_ATTR_BYTE = 32

_ATTRIBUTES: dict[int, int] = {
    TokenKind.UNKNOWN: LLAMA_TOKEN_ATTR_UNKNOWN,
    TokenKind.UNUSED: LLAMA_TOKEN_ATTR_UNUSED,
    TokenKind.NORMAL: LLAMA_TOKEN_ATTR_NORMAL,
    TokenKind.USER_DEFINED: LLAMA_TOKEN_ATTR_USER_DEFINED,
    TokenKind.BYTE: LLAMA_TOKEN_ATTR_BYTE,
}


def llama_model_get_vocab(model: int, /) -> llama_vocab_p:
    return dereference(model).handle


def llama_vocab_n_tokens(vocab: llama_vocab_p, /) -> int:
    return len(_tokenizer(vocab).vocabulary.tokens)


def llama_vocab_bos(vocab: llama_vocab_p, /) -> int:
    return LLAMA_TOKEN_NULL if (token := _tokenizer(vocab).bos) is None else token


def llama_vocab_eos(vocab: llama_vocab_p, /) -> int:
    return LLAMA_TOKEN_NULL if (token := _tokenizer(vocab).eos) is None else token


def llama_vocab_is_eog(vocab: llama_vocab_p, token: Any, /) -> bool:
    """Whether the token ends a generation."""
    return _value(token) in _tokenizer(vocab).end_tokens


def llama_vocab_is_control(vocab: llama_vocab_p, token: Any, /) -> bool:
    return bool(llama_vocab_get_attr(vocab, token) & LLAMA_TOKEN_ATTR_CONTROL)


def llama_vocab_get_attr(vocab: llama_vocab_p, token: Any, /) -> int:
    """The token's kind, as bits of `LLAMA_TOKEN_ATTR_*`."""
    model = dereference(vocab).model
    [token] = model.checked([_value(token)])
    kind = int(model.tokenizer.vocabulary.kinds[token])
    control = token in model.tokenizer.control_tokens and kind != TokenKind.UNKNOWN
    if kind == TokenKind.CONTROL:  # The tokenizer shows a few of them as text.
        return LLAMA_TOKEN_ATTR_CONTROL if control else LLAMA_TOKEN_ATTR_USER_DEFINED
    bits = _ATTRIBUTES.get(kind, LLAMA_TOKEN_ATTR_UNDEFINED)
    return bits | LLAMA_TOKEN_ATTR_CONTROL if control else bits


llama_token_get_attr = llama_vocab_get_attr
"""Its older name in llama.cpp, which llguidance calls."""


def llama_token_to_piece(
    vocab: llama_vocab_p, token: Any, buf: Any, length: Any, lstrip: Any, special: Any, /
) -> int:
    """Write a token's bytes, less `lstrip` leading spaces. Their count is negative if too many."""
    piece = dereference(vocab).model.pieces([_value(token)], special=bool(special))
    spaces = len(piece) - len(piece.lstrip(b" "))
    piece = piece[min(spaces, max(_value(lstrip), 0)) :]
    return _write(buf, _value(length), piece, len(piece))


def llama_tokenize(
    vocab: llama_vocab_p,
    text: Any,
    text_len: Any,
    tokens: Any,
    n_tokens_max: Any,
    add_special: Any,
    parse_special: Any,
    /,
) -> int:
    """Write the tokens of some bytes. Their count is negative if they are too many."""
    tokenizer, length = _tokenizer(vocab), _value(text_len)
    if isinstance(text, str):
        raise InputError("llama_tokenize takes bytes. Encode the text.")
    _check_buffer(text, length)
    decoded = ctypes.string_at(text, length).decode(errors="surrogateescape")
    ids = tokenizer.encode(decoded, special=bool(parse_special))
    # Unlike the engine, llama.cpp adds BOS even to a text that starts with it.
    if add_special and tokenizer.adds_bos and tokenizer.bos is not None:
        ids.insert(0, tokenizer.bos)
    if add_special and tokenizer.adds_eos and tokenizer.eos is not None:
        ids.append(tokenizer.eos)
    return _write(tokens, _value(n_tokens_max), bytes((llama_token * len(ids))(*ids)), len(ids))


_TokenizeFunction = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32),
    *(ctypes.c_bool, ctypes.c_bool),
)


def _tokenize_for_native_code(*arguments: Any) -> int:
    """No exception may leave it, because the caller would then read an undefined count."""
    try:
        return llama_tokenize(*arguments)
    except LlamaloomError as error:
        with contextlib.suppress(Warning):
            warn(f"llama_tokenize gave no tokens. {error}")
        return 0


_lib = SimpleNamespace(llama_tokenize=_TokenizeFunction(_tokenize_for_native_code))
"""llguidance takes this function's address from the original's shared library."""


def _tokenizer(vocab: llama_vocab_p) -> Tokenizer:
    return dereference(vocab).model.tokenizer


def _value(number: Any) -> Any:
    """An argument may be Python's number, or ctypes'."""
    return getattr(number, "value", number)


def _write(buffer: Any, capacity: int, data: bytes, count: int) -> int:
    if count > capacity:
        return -count
    if isinstance(buffer, bytes | str):
        raise InputError("The buffer is read-only. Make one with ctypes.create_string_buffer.")
    _check_buffer(buffer, len(data))
    ctypes.memmove(buffer, data, len(data))
    return count


def _check_buffer(buffer: Any, size: int) -> None:
    """Refuse to go past a buffer's end, where that is known. A pointer is trusted, as in C."""
    sized = isinstance(buffer, bytes | ctypes.Array)
    if size < 0 or (size and not buffer) or (sized and size > memoryview(buffer).nbytes):
        raise InputError(f"The buffer does not hold {size} bytes. Pass its true length.")
