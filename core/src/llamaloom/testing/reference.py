"""What transformers computes, on tokens for which rounding decides nothing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .libraries import library

Floats = NDArray[np.float32]
SOURCE = 40
"""So many first tokens are the prompt where the rest are fed one by one, or go to a decoder."""
_USABLE = 3, 256
_CLOSE, _MAX_DRAWS = 0.01, 200


@dataclass(frozen=True)
class Sample:
    """A random token sequence, with transformers' results for it."""

    tokens: list[int]
    rows: Floats
    """Logits or embeddings. For an encoder-decoder, those from the start token on."""
    layers: list[Floats]
    scores: Floats | None


def row_errors(found: Floats, expected: Floats) -> Floats:
    """Each row's relative error."""
    errors: Floats = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return errors


def random_tokens(length: int, seed: int) -> tuple[np.random.Generator, NDArray[np.int64]]:
    """Tokens that share no prefix with another seed's, and the generator that drew them."""
    random = np.random.default_rng(seed)
    tokens = random.integers(*_USABLE, length)
    tokens[0] = _USABLE[0] + seed
    return random, tokens


def sample(model: Any, length: int, *, seed: int) -> Sample:
    """A token whose experts or selected keys almost tie is drawn again: F16 could swap them."""
    random, tokens = random_tokens(length, seed)
    for _ in range(_MAX_DRAWS):
        found, close = _run(model, tokens.tolist())
        if not close.any():
            break
        tokens[close] = random.integers(*_USABLE, close.sum())
    return found


def generated_rows(model: Any, whole: Sample) -> Floats:
    """The logits of a text that grows token by token. LongRoPE starts with its short factors."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return whole.rows
    short, _ = _run(model, whole.tokens[: rope["original_max_position_embeddings"]])
    return np.concatenate([short.rows, whole.rows[len(short.rows) :]])


def _near_ties(scores: Floats, used: int) -> NDArray[np.bool_]:
    """Whether each token's selection is in doubt, given an indexer's (..., tokens, keys)."""
    ranked = np.ma.masked_invalid(-np.sort(-scores.reshape(-1, *scores.shape[-2:])))
    if used == ranked.shape[-1]:
        return np.zeros(ranked.shape[1], np.bool_)
    close = ranked[..., used - 1] - ranked[..., used] <= _CLOSE * ranked.std(-1)
    return np.asarray(close.filled(False).any(0))


def _run(model: Any, tokens: list[int]) -> tuple[Sample, NDArray[np.bool_]]:
    torch, close, layers = library("torch"), np.zeros(len(tokens), np.bool_), []

    def watch(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") == "topk" and args[0].ndim == 2:
            ranked, used = args[0].sort(descending=True).values.clamp(min=-1e3), result[1].shape[1]
            if used < ranked.shape[1]:
                margin = ranked[:, used - 1] - ranked[:, used]
                close[(margin < _CLOSE * ranked[:, used].abs().clamp(min=1e-3)).numpy()] = True
        elif getattr(function, "__name__", "") == "topk" and args[0].shape[-2] == len(tokens):
            close[_near_ties(args[0].numpy(), result[1].shape[-1])] = True
        return result

    def keep(_: Any, inputs: Any, result: Any) -> None:
        layers.append((result[0] if isinstance(result, tuple) else result)[0].numpy().copy())

    inputs = {"input_ids": torch.tensor([tokens])}
    if model.config.is_encoder_decoder:
        answer = [model.config.decoder_start_token_id, *tokens[SOURCE:]]
        inputs = {
            "input_ids": inputs["input_ids"][:, :SOURCE],
            "decoder_input_ids": torch.tensor([answer]),
        }
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    hooks = [block.register_forward_hook(keep) for block in blocks]
    watching = type("Watching", (torch.overrides.TorchFunctionMode,), {"__torch_function__": watch})
    with torch.no_grad(), watching():
        result = model(**inputs, **({"use_cache": False} if model.can_generate() else {}))
        for hook in hooks:
            hook.remove()
        logits = getattr(result, "logits", None)
        if model.can_generate():
            return Sample(tokens, result.logits[0].numpy(), layers, None), close
        rows = model.base_model(**inputs).last_hidden_state[0].numpy()
    return Sample(tokens, rows, layers, None if logits is None else logits.numpy()), close
