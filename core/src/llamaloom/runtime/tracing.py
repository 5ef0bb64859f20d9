"""Records a model's forward pass for one shape of batch, without the work that no output needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from .. import nn
from ..errors import LlamaloomError, PluginError
from ..nn import Tensor

# Each row of their result depends on the same row of their inputs, and on no other.
_ROW_WISE = {"add", "multiply", "scale", "reshape", "project", "part", "gate", "rms_norm"}
_ROW_WISE |= {"choose", "expert_gate", "experts", "blend"}


@dataclass(frozen=True)
class Trace:
    operations: list[Tensor]
    """Each after its inputs."""
    stores: list[Tensor]
    """The writes to KV memory, which happen whether or not logits are wanted."""
    logits: Tensor | None


def trace(model: nn.Model, *, tokens: int, outputs: int) -> Trace:
    logits = _forward(model, tokens)
    operations = _ancestors([logits])
    stores = [tensor for tensor in operations if tensor.op == "remember"]
    if outputs == 0:
        return Trace(_ancestors(stores), stores, None)
    if outputs < tokens:
        logits = _narrow(operations, outputs)
        operations = _ancestors([logits])
    return Trace(operations, stores, logits)


def _forward(model: nn.Model, tokens: int) -> Tensor:
    name = f"{type(model).__module__}.{type(model).__name__}"
    inputs = nn.Inputs(Tensor("tokens", (), (tokens,)), Tensor("positions", (), (tokens,)))
    try:
        logits = model(inputs)
    except LlamaloomError:
        raise
    except Exception as error:
        raise PluginError(f"The forward pass of {name} is broken: {error!r}.") from error
    expected = (tokens, model.config.vocab_size)
    if not isinstance(logits, Tensor) or logits.shape != expected:
        raise PluginError(f"The forward pass of {name} gave {logits!r}, not logits of {expected}.")
    return logits


def _ancestors(roots: Iterable[Tensor]) -> list[Tensor]:
    found = set(roots)
    waiting = list(found)
    while waiting:
        for source in waiting.pop().inputs:
            if source not in found:
                found.add(source)
                waiting.append(source)
    return sorted(found, key=lambda tensor: tensor.serial)


def _narrow(operations: list[Tensor], rows: int) -> Tensor:
    """Redo all that follows the last mixing of rows, on the wanted rows alone."""
    last_mixing = max(i for i, tensor in enumerate(operations) if tensor.op not in _ROW_WISE)
    narrowed: dict[Tensor, Tensor] = {}

    def narrow(tensor: Tensor) -> Tensor:
        if tensor not in narrowed:
            # A projection is not a value: its parts are. A norm must stay next to the product that
            # may take it in, or its rounding would depend on which rows are wanted.
            if tensor.op in ("project", "rms_norm"):
                return redo(tensor)
            narrowed[tensor] = Tensor("select", (tensor,), (rows, *tensor.shape[1:]))
        return narrowed[tensor]

    def redo(tensor: Tensor) -> Tensor:
        inputs = tuple(map(narrow, tensor.inputs))
        narrowed[tensor] = Tensor(tensor.op, inputs, (rows, *tensor.shape[1:]), tensor.subject)
        return narrowed[tensor]

    for tensor in operations[last_mixing + 1 :]:
        redo(tensor)
    return narrow(operations[-1])
