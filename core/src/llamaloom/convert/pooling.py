"""How a sentence-transformers checkpoint pools its tokens' embeddings."""

from pathlib import Path

from ..errors import ConversionError
from .files import interpreting, read_json, read_json_value

_NUMBERS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_FLAG = "pooling_mode_"


def read_pooling(folder: Path) -> dict[str, int]:
    """The setting `pooling_type`, with GGUF's number, and the sizes of any Dense modules."""
    path, found = folder / "modules.json", {}
    if not path.exists():
        return {}
    with interpreting(path):
        for module in read_json_value(path):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                found["pooling_type"] = _number(folder / Path(module["path"]).name / "config.json")
            elif kind == "Dense":
                settings = read_json(folder / Path(module["path"]).name / "config.json")
                if settings.get("bias") or "Identity" not in settings.get(
                    "activation_function", ""
                ):
                    raise ConversionError(
                        f"{path} has a Dense module with a bias or an activation, which is not "
                        "supported. Use another model."
                    )
                for side in "in", "out":
                    found[f"dense_{module['idx']}_feat_{side}"] = settings[f"{side}_features"]
            elif kind not in ("Transformer", "Normalize"):
                raise ConversionError(
                    f"{path} has a {kind} module, without which the embeddings would be wrong, and "
                    "which is not supported. Use another model."
                )
    return found


def dense_modules(folder: Path) -> dict[int, Path]:
    """Their folders, by their places among the modules."""
    path = folder / "modules.json"
    with interpreting(path):
        modules = read_json_value(path) if path.exists() else []
        return {
            m["idx"]: folder / Path(m["path"]).name for m in modules if m["type"].endswith(".Dense")
        }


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
