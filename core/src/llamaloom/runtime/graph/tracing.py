"""Traces a model's forward pass for one batch shape, without the work that no output needs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import nn
from ...errors import LlamaloomError, PluginError
from ...nn import Operation, Tensor, attention, functions, layers, sparse
from ...nn.module import calls
from ...nn.tensor import ForwardError
from ..ops.imatrix import activation_sums_for
from .expansion import PRIMITIVES, ancestors

select = Operation("select", lambda x, rows: (rows, *x.shape[1:]))
"""The rows of the tokens whose outputs are wanted."""
previous_states = Operation("previous states")
"""Each token's predecessor's hidden state. It takes the step's, and the number of sequences."""
given_states = Operation("given states", lambda shape: shape)
"""The hidden states that a draft head's batch brings."""
_RESULTS = {"logits", "embeddings", "scores"}


@dataclass(frozen=True)
class Trace:
    """The operations of one forward pass."""

    operations: list[Tensor]
    """In topological order."""
    stores: list[Tensor]
    """The writes to the KV cache and recurrent states, which run even if no result is wanted."""
    results: list[Tensor]
    activation_sums: Sequence[Tensor] = ()
    hidden: Tensor | None = None
    """The hidden states for drafters: of all tokens if a draft head caches, else of the outputs."""


@dataclass(frozen=True)
class ModelSignature:
    """A model's inputs and outputs: the limits of the former and the shapes of the latter."""

    shapes: dict[str, tuple[int, ...]]
    """One token's shape in "logits", "embeddings", "scores" and each module that runs once."""
    limits: dict[str, int]
    """The embedding table's size, for each of "tokens", "positions" and "segments" with one."""
    shares_memory: bool = False
    """Whether the last layers attend only to the KV cache of earlier ones."""

    @property
    def final_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the model's results, without those of its modules."""
        return {name: shape for name, shape in self.shapes.items() if name in _RESULTS}

    @property
    def result(self) -> str:
        """The name of the model's main result."""
        return next(name for name in ("logits", "scores", "embeddings") if name in self.shapes)


def trace_signature(model: nn.Model) -> ModelSignature:
    named, operations, _ = _forward(model, 2, modules=True)
    limits: dict[str, int] = {}
    for tensor in operations:
        if tensor.op is layers.embed:
            numbers, rows = tensor.inputs[0].op.name, tensor.subject.weight.shape[0]
            limits[numbers] = min(rows, limits.get(numbers, rows))
    counts = Counter(tensor.op for tensor in operations)
    shapes = {name: tensor.shape[1:] for name, tensor in named.items()}
    caches = counts[attention.write_cache] + counts[attention.read_cache]
    readers = counts[attention.attend] + counts[sparse.select_blocks]
    return ModelSignature(shapes, limits, readers > caches)


def trace(
    model: nn.Model,
    names: Sequence[str],
    *,
    tokens: int,
    outputs: int,
    imatrix: bool = False,
    head: nn.DraftHead | None = None,
    sequences: int = 0,
) -> Trace:
    """Trace the named results. With no names, trace an encoder-decoder's encoder.

    Given the number of `sequences`, it also gives hidden states, and fills the `head`'s KV cache.
    """
    if not names:
        operations = _operations(_run(model, model.encode, tokens), tokens)
        return Trace(operations, [tensor for tensor in operations if tensor.op.stores], [])
    modules = not _RESULTS.issuperset(names)
    named, operations, by_module = _forward(model, tokens, modules=modules)
    stores = [tensor for tensor in operations if tensor.op.stores]
    results = [named[name] for name in names] if outputs else []
    hidden, head_stores = None, []
    if sequences:
        hidden = _read(model, head, by_module, tokens) if head else named["embeddings"]
        if head and head.layers_of(nn.Attention):
            drafted = _draft(model, head, previous_states(hidden, sequences))
            head_stores = [x for x in ancestors(drafted, {*operations}) if x.op.stores]
    if hidden and not head_stores and 0 < outputs < tokens:
        *results, hidden = _narrow([*results, hidden], outputs)
    elif 0 < outputs < tokens:
        results = _narrow(results, outputs)
    hidden, stores = hidden if outputs or head_stores else None, stores + head_stores
    activation_sums = activation_sums_for(operations) if imatrix else []
    roots = [*stores, *results, *activation_sums, *filter(None, [hidden])]
    return Trace(ancestors(roots), stores, results, activation_sums, hidden)


def trace_draft(model: nn.Model, head: nn.DraftHead, *, tokens: int, outputs: int) -> Trace:
    """Trace a step of the draft head alone. Its results are logits and hidden states."""
    shape = _read(model, head, _forward(model, tokens, modules=False)[2], tokens).shape
    results = list(_draft(model, head, given_states(shape)))
    nn.require(results[1].shape == shape, "a draft head that changes its state's size", *results)
    stores = [tensor for tensor in _operations(results, tokens) if tensor.op.stores]
    results = _narrow(results, outputs) if outputs < tokens else results
    return Trace(ancestors(stores + results), stores, results)


def _read(
    model: nn.Model, head: nn.DraftHead, results: dict[nn.Module, Any], tokens: int
) -> Tensor:
    hidden: Tensor = _run(model, lambda _: head.read(results), tokens)
    nn.require(len(hidden.shape) == 2, "a draft head, whose states have two axes,", hidden)
    return hidden


def _draft(model: nn.Model, head: nn.DraftHead, hidden: Tensor) -> tuple[Tensor, Tensor]:
    logits, following = _run(model, lambda batch: head.draft(batch, hidden), hidden.shape[0])
    return logits, following


def _forward(
    model: nn.Model, tokens: int, *, modules: bool
) -> tuple[dict[str, Tensor], list[Tensor], dict[nn.Module, Any]]:
    """The named tensors, all operations that the model's results need, and each module's result."""
    noted: list[tuple[nn.Module, object]] = []
    before = calls.set(noted)
    try:
        result = _run(model, model, tokens)
    finally:
        calls.reset(before)

    expected = (tokens, model.config.vocab_size)
    if isinstance(result, nn.Encoding):
        named = {name: tensor for name, tensor in vars(result).items() if tensor is not None}
    elif isinstance(result, Tensor) and result.shape == expected:
        named = {"logits": result}
    else:
        raise PluginError(
            f"The forward pass of {_family(model)} gave {result!r}, not logits of {expected}."
        )
    operations = _operations(named.values(), tokens)
    if projections := [tensor for tensor in operations if tensor.op is layers.projection]:
        named.setdefault("embeddings", projections[-1].inputs[0])
    return (_by_path(model, noted) if modules else {}) | named, operations, dict(noted)


def _operations(results: Iterable[Tensor], tokens: int) -> list[Tensor]:
    """All that the results depend on. The runtime's rules need a row for each token."""
    operations = ancestors(results)
    for node in operations:
        if node.shape[0] != tokens and not (node.op.lowering or node.op in PRIMITIVES):
            nn.require(
                False, f"{node.op.name}, which needs a row for each of {tokens} tokens,", node
            )
    return operations


def _run(model: nn.Model, forward: Callable[[nn.Inputs], Any], tokens: int) -> Any:
    ids = functions.token_ids, functions.position_ids, functions.segment_ids
    inputs = nn.Inputs(*(op(tokens) for op in ids))
    try:
        return forward(inputs)
    except LlamaloomError:
        raise
    except Exception as error:
        raise ForwardError(f"The forward pass of {_family(model)} failed: {error!r}.") from error


def _family(model: nn.Model) -> str:
    return f"{type(model).__module__}.{type(model).__name__}"


def _by_path(model: nn.Model, noted: list[tuple[nn.Module, object]]) -> dict[str, Tensor]:
    paths = {module: path.removesuffix(".") for path, module in model.modules() if not module.flat}
    results: dict[str, set[Tensor]] = {}
    for module, result in noted:
        if not isinstance(result, Tensor) or result.is_constant or result.op.integers:
            continue
        if paths.get(module):
            results.setdefault(paths[module], set()).add(result)
    return {path: tensors.pop() for path, tensors in results.items() if len(tensors) == 1}


def _narrow(results: list[Tensor], rows: int) -> list[Tensor]:
    """Recompute all that follows the last mixing of tokens, on the output rows alone."""
    narrowed: dict[Tensor, Tensor] = {}

    def narrow(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.is_constant:
            return tensor
        if tensor not in narrowed:
            # A projection is not a value: its parts are. A norm must stay next to the product that
            # may fuse it, or its rounding would depend on which rows are wanted.
            if tensor.op in (layers.projection, layers.weighted_rms_norm):
                return redo(tensor)
            narrowed[tensor] = select(tensor, rows)
        return narrowed[tensor]

    def redo(tensor: Tensor) -> Tensor:
        arguments = tuple(map(narrow, tensor.arguments))
        narrowed[tensor] = Tensor(tensor.op, arguments, (rows, *tensor.shape[1:]))
        return narrowed[tensor]

    for tensor in _after_last_mixing(results):
        redo(tensor)
    return list(map(narrow, results))


def _after_last_mixing(results: list[Tensor]) -> list[Tensor]:
    """In order, the operations that the results need and that follow all that are not row-wise."""
    found, waiting = [], {x.serial: x for x in results if not x.is_constant}
    while (latest := waiting.pop(max(waiting))).op.row_wise:
        found.append(latest)
        waiting |= {x.serial: x for x in latest.inputs if not x.is_constant}
    return found[::-1]
