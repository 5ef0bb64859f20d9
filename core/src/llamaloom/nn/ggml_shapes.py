"""The ggml functions that a lowering may call, each with a rule for the shape of its result.

A rule takes the function's arguments, with a shape in numpy's order for each tensor. It gives
None where ggml would fail an assertion, which ends the process.
"""

import math
from collections.abc import Callable

Shape = tuple[int, ...]


def broadcasts(shape: Shape, to: Shape) -> bool:
    sizes = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, whole) for size, whole in sizes)


def _concat(a: Shape, b: Shape, dimension: int) -> Shape | None:
    axis = range(len(a))[::-1][dimension]  # ggml counts from the last axis.
    fits = dimension >= 0 and a[:axis] == b[:axis] and a[axis + 1 :] == b[axis + 1 :]
    return (*a[:axis], a[axis] + b[axis], *a[axis + 1 :]) if fits else None


def _mul_mat(a: Shape, b: Shape) -> Shape | None:
    fits = len(b) > 1 and a[-1] == b[-1] and broadcasts(a[:-2], b[:-2])
    return (*b[:-1], a[-2]) if fits else None


def _ssm_conv(series: Shape, kernel: Shape) -> Shape | None:
    (sequences, width, length), (channels, size) = series, kernel
    return (sequences, length - size + 1, width) if width == channels and length >= size else None


def _ssm_scan(state: Shape, x: Shape, dt: Shape, a: Shape, b: Shape, c: Shape) -> Shape | None:
    (sequences, tokens, heads, head_size), (groups, size) = x, b[2:]
    fits = state == (sequences, heads, head_size, size) and dt == x[:3] and heads % groups == 0
    fits = fits and b == c == (sequences, tokens, groups, size) and a in ((heads, size), (heads, 1))
    return (math.prod(x) + math.prod(state),) if fits else None


def _delta_net(
    q: Shape, k: Shape, v: Shape, g: Shape, beta: Shape, state: Shape, kept: int = 1
) -> Shape | None:
    sequences, tokens, heads, size = v
    fits = q == k == (sequences, tokens, q[2], size) and heads % q[2] == 0
    fits = fits and beta == (*v[:3], 1) and g in (beta, v) and kept in (1, tokens)
    fits = fits and isinstance(kept, int) and state == (sequences, heads, size, size)
    return (sequences * (tokens + kept * size), heads * size) if fits else None


def _get_rows(x: Shape, rows: Shape) -> Shape | None:
    (matrices, _, width), (lists, count) = x, rows
    return (lists, count, width) if matrices == lists else None


def _hc_post(y: Shape, streams: Shape, shares: Shape, mixing: Shape) -> Shape | None:
    tokens, count, width = streams
    fits = (y, shares, mixing) == ((tokens, width), (tokens, count), (tokens, count, count))
    return streams if fits else None


def _hc_comb(mixes: Shape, scale: Shape, base: Shape, epsilon: float, steps: int) -> Shape | None:
    fits = mixes[1:] == base == (24,) and scale == (3,) and isinstance(steps, int)
    return (mixes[0], 4, 4) if fits and 0 < steps < 1 << 31 else None


def _wkv(*shapes: Shape) -> Shape | None:
    *inputs, (sequences, values) = shapes
    tokens, heads, size = inputs[0]
    fits = len(set(inputs)) == 1 and values == heads * size * size and tokens % sequences == 0
    # With other head sizes, the CPU writes out of bounds and CUDA aborts.
    return (tokens + sequences * size, heads * size) if fits and size in (64, 128) else None


def _wkv6(k: Shape, v: Shape, r: Shape, first: Shape, decay: Shape, state: Shape) -> Shape | None:
    return _wkv(k, v, r, decay, state) if first == k[1:] else None


def _each(names: str, kinds: str, rule: Callable[..., Shape | None]) -> "dict[str, Signature]":
    return dict.fromkeys(names.split(), (kinds, rule))


Signature = tuple[str, Callable[..., Shape | None]]
"""A letter for each argument (`t` a tensor, `n` a number, `o` an optional one), and the rule."""
SIGNATURES: dict[str, Signature] = {
    **_each("abs cos cumsum elu exp expm1 floor log sin soft_max sqrt step", "t", lambda x: x),
    **_each("gelu gelu_erf relu sigmoid silu softplus tanh", "t", lambda x: x),
    **_each("add sub mul div", "tt", lambda a, b: a if broadcasts(b, a) else None),
    **_each("swiglu_split geglu_split geglu_erf_split", "tt", lambda a, b: a if a == b else None),
    **_each("norm rms_norm", "tn", lambda x, epsilon: x if epsilon >= 0 else None),
    **_each("scale fill", "tn", lambda x, value: x),
    "clamp": ("tnn", lambda x, low, high: x if low <= high else None),
    "scale_bias": ("tnn", lambda x, scale, bias: x),
    "swiglu_oai": ("ttnn", lambda a, b, slope, limit: a if a == b else None),
    "sum_rows": ("t", lambda x: (*x[:-1], 1)),
    "transpose": ("t", lambda x: (*x[:-2], x[-1], x[-2])),
    "concat": ("ttn", _concat),
    "mul_mat": ("tt", _mul_mat),
    "get_rows": ("tt", _get_rows),
    "dsv4_hc_pre": ("tt", lambda x, shares: x[::2] if len(x) == 3 and shares == x[:2] else None),
    "dsv4_hc_post": ("tttt", _hc_post),
    "dsv4_hc_comb": ("tttnn", _hc_comb),
    "ssm_conv": ("tt", _ssm_conv),
    "ssm_scan": ("tttttt", _ssm_scan),
    "rwkv_wkv6": ("tttttt", _wkv6),
    "rwkv_wkv7": ("ttttttt", _wkv),
    "gated_delta_net": ("tttttto", _delta_net),
}
