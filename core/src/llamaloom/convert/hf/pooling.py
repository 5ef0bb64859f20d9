"""Reads a sentence-transformers checkpoint's pooling settings."""

from pathlib import Path
from typing import Any

from ...errors import ConversionError
from .files import interpreting, read_json, read_json_value

RANK = 4
"""GGUF's `pooling_type` of a reranker."""
_NUMBERS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_FLAG = "pooling_mode_"


def read_pooling(folder: Path) -> dict[str, Any]:
    """The setting `pooling_type`, with GGUF's number, and the sizes of any Dense modules.

    A LogitScore module gives `score_token_ids`: the token for a match, and any for a mismatch.
    """
    path, found = folder / "modules.json", dict[str, Any]()
    if not path.exists():
        return {}
    with interpreting(path):
        for module in read_json_value(path):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                found["pooling_type"] = _number(folder / Path(module["path"]).name / "config.json")
            elif kind == "Dense":
                settings = read_json(folder / Path(module["path"]).name / "config.json")
                activation = settings.get("activation_function", "")
                if settings.get("bias") or "Identity" not in activation:
                    raise ConversionError(
                        f"{path} has a Dense module with a bias or an activation, which is not "
                        "supported. Use another model."
                    )
                for side in "in", "out":
                    found[f"dense_{module['idx']}_feat_{side}"] = settings[f"{side}_features"]
            elif kind == "LogitScore":
                found["pooling_type"] = RANK
                found["score_token_ids"] = _score_tokens(folder / Path(module["path"]).name)
            elif kind not in ("Transformer", "Normalize"):
                raise ConversionError(
                    f"{path} has a {kind} module, without which the embeddings would be wrong, and "
                    "which is not supported. Use another model."
                )
    return found


def module_folders(folder: Path, kind: str) -> dict[int, Path]:
    """The folders of the modules of one kind, by their places among all the modules."""
    path = folder / "modules.json"
    with interpreting(path):
        return {
            module.get("idx", place): folder / Path(module["path"]).name
            for place, module in enumerate(read_json_value(path) if path.exists() else [])
            if module["type"].endswith(f".{kind}")
        }


def includes_prompt(folder: Path) -> bool:
    """Whether the tokens of a prompt are pooled with those of the text."""
    modules = module_folders(folder, "Pooling").values()
    return all(read_json(one / "config.json").get("include_prompt", True) for one in modules)


def _score_tokens(module: Path) -> list[int]:
    settings = read_json(path := module / "config.json")
    with interpreting(path):
        match, mismatch = settings["true_token_id"], settings.get("false_token_id")
        ids = [match] if mismatch is None else [match, mismatch]
        if not all(type(id) is int and id >= 0 for id in ids):
            raise ValueError(f"{ids} are not token ids")
    return ids


def _number(path: Path) -> int:
    settings = read_json(path)
    with interpreting(path):
        modes = settings.get("pooling_mode") or [
            name.removeprefix(_FLAG)
            for name, on in settings.items()
            if name.startswith(_FLAG) and on
        ]
        modes = [modes] if isinstance(modes, str) else modes
        if len(modes) != 1 or modes[0] not in _NUMBERS:
            raise ConversionError(
                f"{path} should pool by the mean, the first token or the last, but it names "
                f"{' and '.join(modes) or 'none'}. Check that it exists, or use another model."
            )
        return _NUMBERS[modes[0]]
