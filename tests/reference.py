"""Operations in a few lines of numpy, in F64."""

import numpy as np


def attention(layer, q, k, v, sinks=None, weight_type=np.float64):
    """For one whole sequence of (tokens, heads, size)."""
    k, v = (np.repeat(x, layer.heads // layer.kv_heads, 1).astype(np.float64) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * np.tanh(scores / layer.soft_cap)
    behind = np.arange(len(q))[:, None] - np.arange(len(q))
    hidden = (layer.causal & (behind < 0)) | (np.abs(behind) >= (layer.window or len(q)))
    if layer.alibi:  # For a number of heads that is a power of two.
        slopes = 2.0 ** (-layer.alibi * np.arange(1, layer.heads + 1) / layer.heads)
        scores -= slopes[:, None, None] * np.abs(behind)
    scores[:, hidden] = -np.inf
    peaks = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peaks)
    totals = weights.sum(-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks[:, None, None] - peaks)
    weights = (weights / totals).astype(weight_type)
    return (weights @ v.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(q), -1)


def hadamard(x, run=None):
    """Of each head. In F32 and by butterflies, so that a rounding to 4 bits falls alike."""
    run = run or x.shape[-1] & -x.shape[-1]
    runs = x.reshape(-1, *[2] * (run.bit_length() - 1))
    for axis in range(runs.ndim - 1, 0, -1):
        a, b = np.split(runs, 2, axis)
        runs = np.concatenate([a + b, a - b], axis)
    return runs.reshape(x.shape) * (1 / np.sqrt(np.float32(run)))


def _fp8_values():
    """E4M3 in the Open Compute Project's specification: a bias of 7, and no infinity."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction / 512)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


FP8_VALUES = _fp8_values()


def rounded_to_fp8(x):
    step = 2.0 ** (np.frexp(np.maximum(np.abs(x), 2**-6))[1] - 4)
    return (np.round(x / step) * step).clip(-448, 448).astype(np.float32)
