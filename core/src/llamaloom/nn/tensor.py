"""The values of a forward pass, the operations that make them, and their arithmetic."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..errors import PluginError
from .ggml_shapes import SIGNATURES, Shape, broadcasts

_serials = itertools.count()
_MAX_AXES = 4
_NUMBERS = int, float, np.integer, np.floating


class ForwardError(PluginError):
    """A forward pass failed, through a mistake of its own or of its settings."""


class Operand:
    """The base of `Tensor` and `Weight`: numpy's arithmetic, which never mixes tokens."""

    __array_ufunc__ = None  # So that a numpy number on the left defers to these methods.
    shape: Shape

    def __add__(self, other: "Operand | float") -> "Tensor":
        return add(self, other) if _is_operand(other) else _affine(self, 1, other)

    def __sub__(self, other: "Operand | float") -> "Tensor":
        return _subtract(self, other) if _is_operand(other) else _affine(self, 1, -_number(other))

    def __rsub__(self, other: float) -> "Tensor":
        return _affine(self, -1, _number(other))

    def __mul__(self, other: "Operand | float") -> "Tensor":
        if _is_operand(other):
            return _multiply(self, other)
        return _tensor(self) if other == 1 else _affine(self, other, 0)

    def __truediv__(self, other: "Operand | float") -> "Tensor":
        if _is_operand(other):
            return _divide(self, other)
        require(other != 0, "a division by zero", self)
        return self * (1 / _number(other))

    def __rtruediv__(self, other: float) -> "Tensor":
        return _filled(self, _number(other)) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Tensor":
        return self * -1

    def __pow__(self, power: "Operand | float") -> "Tensor":
        """Unless the power is a whole number, the base must be positive."""
        if _is_operand(power) or _number(power) % 1:
            return sqrt(self) if power == 0.5 else exp(log(self) * power)
        if (count := int(_number(power))) <= 0:
            return 1 / self**-count if count else _filled(self, 1)
        if count == 1:
            return _tensor(self)
        root = self ** (count // 2)
        return root * root * self if count % 2 else root * root

    def __rpow__(self, base: float) -> "Tensor":
        require(_number(base) > 0, f"powers of {base}, which is not positive,", self)
        return exp(self * math.log(base))

    def __matmul__(self, other: "Operand") -> "Tensor":
        """A matrix product for each token, or each token's product with an exact weight."""
        return _matmul(self, other)

    def __getitem__(self, index: Any) -> "Tensor":
        """Integers, slices with a positive step, `None` and `...`. All tokens must be kept."""
        x, parts = _tensor(self), index if isinstance(index, tuple) else (index,)
        try:
            basic = all(p is None or p is ... or type(p) in (int, slice) for p in parts)
            shape = np.broadcast_to(0, x.shape)[parts].shape if basic else ()
        except (IndexError, TypeError, ValueError):
            shape = ()
        require(bool(shape) and all(shape), f"the index {index!r:.60}", x)
        given = [part for part in parts if part is not None]
        if ... in given:
            at = given.index(...)
            given[at : at + 1] = [slice(None)] * (len(x.shape) - len(given) + 1)
        keeps_tokens = given[:1] in ([], [slice(None)]) and parts[:1] != (None,)
        require(x.is_constant or keeps_tokens, f"{index!r:.60}, which indexes the tokens,", x)
        for axis, part in enumerate(given):
            kept = range(x.shape[axis])[part]
            kept = kept if isinstance(kept, range) else range(kept, kept + 1)
            require(kept.step > 0, "a slice with a negative step", x)
            x = x if len(kept) == x.shape[axis] else _slice(x, axis, kept)
        return x if x.shape == shape else x.reshape(*shape)

    def reshape(self, *shape: int) -> "Tensor":
        """The same values in another shape, with the tokens still first. One size may be -1."""
        x, known = _tensor(self), math.prod(size for size in shape if size != -1)
        sizes = tuple(math.prod(x.shape) // (known or 1) if n == -1 else n for n in shape)
        fits = math.prod(sizes) == math.prod(x.shape) and shape.count(-1) <= 1
        require(fits and (x.is_constant or sizes[:1] == x.shape[:1]), f"the shape {shape}", x)
        return view(x, sizes) if x.is_constant else reshape_rows(x, sizes[1:])

    @property
    def mT(self) -> "Tensor":
        """The matrices of the last two axes, transposed."""
        inner_axis(_tensor(self), -2, "a transposition")
        return _transpose(self)


class Weight(Operand):
    """A tensor that the model file must hold, unless it is optional or tied to another."""

    on_disk = False
    """Whether it is a table so large that it is converted piece by piece, and not kept resident."""
    integers = False
    """Whether a file has it as I32. It is then `exact` too."""

    def __init__(
        self,
        *shape: int,
        optional: bool = False,
        tied_to: "Weight | None" = None,
        exact: bool = False,
    ) -> None:
        self.shape = shape
        self.optional = optional
        """If the file lacks it, the attribute that holds it becomes None."""
        self.tied_to = tied_to
        """The weight that stands in if the file lacks this one."""
        self.exact = exact or len(shape) == 1
        """Whether it is never quantized, and is F32 in memory whatever the file has."""
        self.name = ""
        """The tensor's name in the file. `Module.bind` sets it."""


class Tensor(Operand):
    """A traced F32 tensor. The axes are in numpy's order, and the first one counts tokens."""

    def __init__(self, op: "Operation", arguments: tuple[Any, ...], shape: Shape) -> None:
        self.op, self.arguments, self.shape = op, arguments, shape
        inputs, others, constant = [], [], True
        for one in arguments:
            if isinstance(one, Tensor):
                inputs.append(one)
                constant = constant and one.is_constant
            else:
                others.append(one)
        self.inputs = tuple(inputs)
        self.subject: Any = others[0] if len(others) == 1 else tuple(others)
        """The argument that is no tensor, such as a layer or a number, or a tuple of them."""
        self.is_constant: bool = constant if inputs else op.constant
        """Whether it follows from weights and constants alone, and so has no axis of tokens."""
        self.serial = next(_serials)
        """Greater than that of each input, so sorting by it gives an order to compute in."""

    def __repr__(self) -> str:
        return f"Tensor({self.op.name}, {self.shape})"

    def split_heads(self, head_size: int) -> "Tensor":
        """(tokens, heads * head_size) to (tokens, heads, head_size)."""
        width = math.prod(self.shape[1:])
        require(head_size > 0 and width % head_size == 0, f"heads of size {head_size}", self)
        return reshape_rows(self, (width // head_size, head_size))

    def join_heads(self) -> "Tensor":
        return reshape_rows(self, (math.prod(self.shape[1:]),))

    def repeat_heads(self, times: int) -> "Tensor":
        """Repeat each head so many times in a row."""
        require(len(self.shape) == 3 and times > 0, f"{times} repeats of each head", self)
        return _repeat_heads(self, times) if times > 1 else self

    def split(self, *widths: int) -> tuple["Tensor", ...]:
        """Cut the last axis into parts."""
        fits = len(self.shape) > 1 and sum(widths) == self.shape[-1] and min(widths) > 0
        require(fits, f"a split into {widths}", self)
        ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return tuple(_slice(self, len(self.shape) - 1, range(*pair)) for pair in ends)


def same_shape(x: Tensor, *_: Any) -> Shape:
    return x.shape


@dataclass(eq=False)
class Operation:
    """A kind of step in a forward pass. Calling it checks the arguments, and records the step.

    `shape` and `lowering` take the call's arguments by position, with weights as tensors.
    """

    name: str
    shape: Callable[..., Shape] = same_shape
    """The shape rule. It gives the result's shape, and refuses bad arguments with `require`."""
    lowering: Callable[..., Tensor] | None = None
    """Computes the result with `ggml`, `view` and arithmetic. None leaves it to the runtime."""
    _: KW_ONLY
    row_wise: bool = False
    """Whether a token's result depends on that token alone, so that unwanted rows are skipped."""
    stores: bool = False
    """Whether it writes a KV cache or a recurrent state, and so runs even for no output."""
    uses_matrices: bool = False
    """Whether it multiplies by the weights of its layers, for which an imatrix is collected."""
    integers: bool = False
    """Whether its result holds indices, on which there is no arithmetic."""
    constant: bool = False
    """For one that takes no tensor: whether its result is the same for every batch."""

    def __post_init__(self) -> None:
        if self.lowering:  # It gives the docstring and the signature.
            functools.update_wrapper(self, self.lowering, updated=())
            parameters = inspect.signature(self.lowering).parameters.values()
            if any(one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) for one in parameters):
                raise ForwardError(f"The operation {self.name} has a keyword-only parameter.")
        self.__name__ = self.name

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        if named or getattr(self.lowering, "__defaults__", None):
            call = inspect.signature(self).bind(*arguments, **named)
            call.apply_defaults()
            arguments = tuple(call.arguments.values())
        for one in arguments:
            if isinstance(one, Weight):
                arguments = tuple([_stored(x) if isinstance(x, Weight) else x for x in arguments])
                break
        result = Tensor(self, arguments, ())
        if not (inputs := result.inputs) and self.lowering:
            raise ForwardError(f"{self.name} needs a tensor, and was given {arguments!r:.80}.")
        shape = result.shape = tuple(self.shape(*arguments))
        if not (0 < len(shape) <= _MAX_AXES and min(shape) > 0 and type(sum(shape)) is not float):
            require(False, f"{self.name}, which would give {shape} (1 to 4 axes fit),", *inputs)
        for x in inputs:
            if x.op.integers and (self.lowering or self in (ggml, strided_view)):
                require(False, f"{self.name}, which takes no ids or positions,", *inputs)
            if self.row_wise and x.shape[0] != shape[0] and not x.is_constant:
                require(False, f"{self.name}, which must keep the axis of tokens,", *inputs)
        return result


def operation(
    shape: Callable[..., Shape] = same_shape, *, row_wise: bool = False
) -> Callable[[Callable[..., Tensor]], Operation]:
    """Declare an operation whose lowering is the decorated function. See `Operation`."""
    return lambda lower: Operation(lower.__name__.strip("_"), shape, lower, row_wise=row_wise)


def require(fits: bool, operation: str, *operands: Operand) -> None:
    """Stop a mistake of shape here: in ggml it would end the process."""
    if not fits:
        shapes = " and ".join(str(operand.shape) for operand in operands) or "no tensor"
        raise ForwardError(f"The forward pass cannot apply {operation} to {shapes}.")


def inner_axis(x: Tensor, axis: int, operation: str) -> int:
    """An axis, counted from the front. It is not that of the tokens, whose batch is arbitrary."""
    rank = len(x.shape)
    require(-rank <= axis < rank, f"{operation} along axis {axis}", x)
    require(x.is_constant or axis % rank > 0, f"{operation} along the tokens", x)
    return axis % rank


def _is_operand(value: object) -> bool:
    if not isinstance(value, Operand):
        _number(value)
    return isinstance(value, Operand)


def _number(value: Any) -> float:
    if not isinstance(value, _NUMBERS):
        raise ForwardError(
            f"The forward pass computes with a {type(value).__name__}, which is no tensor, weight "
            "or number. Make an array a tensor with nn.constant."
        )
    return float(value)


def _tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else _stored(x)


def _stored(x: Any) -> Tensor:
    require(x.exact, "arithmetic, which needs a weight to be declared exact,", x)
    return Tensor(weight, (x,), x.shape)


def _letter(argument: object) -> str:
    return "t" if isinstance(argument, Tensor) else "n" if isinstance(argument, _NUMBERS) else "?"


def _ggml_shape(name: str, *arguments: Any) -> Shape:
    if name not in SIGNATURES:
        raise ForwardError(f"nn.ggml has no {name!r}. It has {', '.join(sorted(SIGNATURES))}.")
    (kinds, rule), shape = SIGNATURES[name], None
    given = "".join([_letter(one) for one in arguments])
    values = [x.shape if isinstance(x, Tensor) else x for x in arguments]
    if given in (kinds.replace("o", "n"), kinds.rstrip("o")):
        with contextlib.suppress(ValueError, IndexError, TypeError):  # The wrong number of axes.
            shape = rule(*values)
    if shape is None:
        raise ForwardError(f"The forward pass cannot apply ggml_{name} to {values!s:.200}.")
    return shape


def _view_shape(x: Tensor, shape: Shape, strides: Shape, offset: int) -> Shape:
    last = math.prod(shape) - 1
    if strides:
        last = sum((n - 1) * step for n, step in zip(shape, (*strides, 1), strict=False))
    fits = len(strides) in (0, len(shape) - 1) and min((offset, *strides)) >= 0
    inside = offset + max(last + 1, math.prod(shape)) <= math.prod(x.shape)
    require(fits and inside, f"a view of {shape} with strides {strides} from {offset}", x)
    return shape


# Every lowering ends in these.
weight = Operation("weight", constant=True)
ggml = Operation("ggml", _ggml_shape)
"""ggml(name, *arguments): the function `ggml_<name>`, with its arguments checked."""
strided_view = Operation("view", _view_shape)
broadcast = Operation("broadcast", lambda x, shape: shape)


def view(x: Operand, shape: Shape, strides: Shape = (), offset: int = 0) -> Tensor:
    """Some of x's values, along any axis. `strides` count values, and leave out the last axis."""
    return strided_view(x, tuple(shape), tuple(strides), offset)


def elementwise(name: str, function: str = "") -> Operation:
    """The operation that applies one of ggml's functions to each value."""
    return Operation(name, same_shape, lambda x: ggml(function or name, x), row_wise=True)


def _binary(name: str, *, commutes: bool = False) -> Operation:
    def shape(a: Tensor, b: Tensor) -> Shape:
        if a.shape == b.shape:
            return a.shape
        pairs = itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)
        whole = tuple(map(max, pairs))[::-1]
        require(broadcasts(a.shape, whole) and broadcasts(b.shape, whole), name, a, b)
        aligned = all(x.is_constant or len(x.shape) == len(whole) for x in (a, b))
        require(aligned, f"{name}, whose operands must have the tokens on one axis,", a, b)
        return whole

    def lowering(a: Tensor, b: Tensor) -> Tensor:
        whole = shape(a, b)  # ggml broadcasts only its second operand.
        if commutes and a.shape != whole:
            a, b = b, a
        return ggml(name, a if a.shape == whole else broadcast(a, whole), b)

    return Operation(name, shape, lowering, row_wise=True)


add, _multiply = _binary("add", commutes=True), _binary("mul", commutes=True)
_subtract, _divide = _binary("sub"), _binary("div")
exp, log, sqrt = map(elementwise, ("exp", "log", "sqrt"))
_filled = Operation("fill", same_shape, lambda x, value: ggml("fill", x, value), row_wise=True)


@operation(row_wise=True)
def _affine(x: Tensor, scale: float, bias: float) -> Tensor:
    return ggml("scale_bias", x, scale, bias) if bias else ggml("scale", x, scale)


@operation(lambda x, row: (x.shape[0], *row), row_wise=True)
def reshape_rows(x: Tensor, row: Shape) -> Tensor:
    return view(x, (x.shape[0], *row))


@operation(lambda x: _ggml_shape("transpose", x), row_wise=True)
def _transpose(x: Tensor) -> Tensor:
    return ggml("transpose", x)


@operation(lambda x, times: (x.shape[0], x.shape[1] * times, x.shape[2]), row_wise=True)
def _repeat_heads(x: Tensor, times: int) -> Tensor:
    tokens, heads, size = x.shape
    return broadcast(x[:, :, None], (tokens, heads, times, size)).reshape(tokens, -1, size)


def _slice_shape(x: Tensor, axis: int, kept: range) -> Shape:
    return (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])


@operation(_slice_shape, row_wise=True)
def _slice(x: Tensor, axis: int, kept: range) -> Tensor:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    stride, offset = x.shape[axis] * inner, kept.start * inner
    if kept.step == 1:
        part = view(x, (outer, len(kept) * inner), (stride,), offset)
    else:
        part = view(x, (outer, len(kept), inner), (stride, kept.step * inner), offset)
    return view(part, _slice_shape(x, axis, kept))


def _matmul_shape(a: Tensor, b: Any) -> Shape:
    require(isinstance(b, Tensor), f"a matrix product with a {type(b).__name__}", a)
    fits = min(len(a.shape), len(b.shape)) > 1 and a.shape[-1] == b.shape[-2]
    require(fits and broadcasts(b.shape[:-2], a.shape[:-2]), "a matrix product", a, b)
    by_token = b.is_constant or len(a.shape) == len(b.shape) > 2
    require(by_token, "a matrix product, which would mix tokens,", a, b)
    return (*a.shape[:-1], b.shape[-1])


@operation(_matmul_shape, row_wise=True)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ggml("mul_mat", b.mT, a)
