"""`llama_decode` and its companions, for the one sequence that is a `Llama`'s context."""

import ctypes
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from ._handles import dereference

__all__ = [
    "llama_batch",
    "llama_batch_free",
    "llama_batch_init",
    "llama_decode",
    "llama_get_logits",
    "llama_get_memory",
    "llama_memory_seq_rm",
]

_NO_ROOM = 1


class llama_batch:
    """The C struct's fields, as arrays."""

    def __init__(self, capacity: int, n_seq_max: int) -> None:
        self.n_tokens = 0
        self.token, self.pos, self.n_seq_id = np.zeros((3, capacity), np.int32)
        self.seq_id = np.zeros((capacity, n_seq_max), np.int32)
        self.logits = np.zeros(capacity, np.int8)


def llama_batch_init(n_tokens: int, embd: int, n_seq_max: int, /) -> llama_batch:
    if embd:
        raise UnsupportedError("A batch holds tokens, and no embeddings. Pass 0 for embd.")
    if min(n_tokens, n_seq_max) < 1:
        raise InputError("A batch needs room for a token and a sequence.")
    return llama_batch(n_tokens, n_seq_max)


def llama_batch_free(batch: llama_batch, /) -> None:
    """The garbage collector frees its arrays."""


def llama_get_memory(ctx: int, /) -> int:
    return dereference(ctx).handle


def llama_memory_seq_rm(mem: int, seq_id: int, p0: int, p1: int, /) -> bool:
    """Remove the positions from `p0` on. It is False for a range that stops before the end."""
    context = dereference(mem).context
    with context.locked():
        start, count = max(p0, 0), len(context.tokens)
        if seq_id > 0 or start >= count or 0 <= p1 <= start:
            return True  # There is nothing to remove.
        if 0 <= p1 < count:
            return False
        context.become(context.tokens[:start])
        return True


def llama_decode(ctx: int, batch: llama_batch, /) -> int:
    """Add the batch's tokens to the context. It gives 0, or 1 if they do not fit."""
    pointee, count = dereference(ctx), batch.n_tokens
    model, context = pointee.model, pointee.context
    if not 0 < count <= len(batch.token):
        raise InputError(f"n_tokens is {count}, and the batch holds 1 to {len(batch.token)}.")
    if batch.seq_id[:count, 0].any() or (batch.n_seq_id[:count] != 1).any():
        raise UnsupportedError("llama_decode has only sequence 0. For several, use Engine.")
    model.require("logits")
    tokens = model.checked(batch.token[:count])
    with context.locked():
        start = len(context.tokens)
        if batch.pos[:count].tolist() != list(range(start, start + count)):
            raise InputError(f"The positions must count up from {start}, where the context ends.")
        if start + count > model.runner.plan.context:
            return _NO_ROOM
        wanted = np.flatnonzero(batch.logits[:count])
        first = int(wanted[0]) if len(wanted) else count - 1
        rows = context.extend_with_logits(tokens, first)
        pointee.logits = np.stack([rows[i - first] for i in wanted]) if len(wanted) else None
    return 0


def llama_get_logits(ctx: int, /) -> Any:
    """A pointer to a row for each token that asked for one. It holds until the next batch."""
    if (logits := dereference(ctx).logits) is None:
        raise InputError("There are no logits. Set batch.logits for a token, and decode it.")
    return logits.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
