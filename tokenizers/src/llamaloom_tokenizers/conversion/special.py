"""Reads the special tokens, such as BOS and EOS, and which are added to a text."""

from collections.abc import Mapping
from typing import Any

from llamaloom.hookspecs import CheckpointFiles

from .definition import steps
from .table import TokenTable, unsupported

# transformers' name for each role, and GGUF's, whose misspelling is part of the format.
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
}
_FURTHER_ENDS = ("eot", "eom")


def special_keys(checkpoint: CheckpointFiles, table: TokenTable) -> dict[str, Any]:
    """Keys without `tokenizer.ggml.`. The tokenizer's own files outrank the model's configs."""
    ids: dict[str, int] = {}
    definition, hf_config = checkpoint.read_json("tokenizer.json"), checkpoint.config
    settings = checkpoint.read_json("tokenizer_config.json")
    older = checkpoint.read_json("special_tokens_map.json")
    for name, names in (("tokenizer_config.json", settings), ("special_tokens_map.json", older)):
        with checkpoint.interpreting(name):
            for role, key in _ROLES.items():
                token = names.get(f"{role}_token")
                text = token["content"] if isinstance(token, dict) else token
                if key not in ids and text and (id := table.find(text)) is not None:
                    ids[key] = id
                    table.add(id, text, special=True)

    path = checkpoint.folder / "tokenizer.json"
    with checkpoint.interpreting(path.name):
        # Without a tokenizer.json this is SentencePiece, which starts a text with its token.
        added = _framing(definition) if definition else {"bos": []}
    keys: dict[str, Any] = {}
    displaced: list[int] = []
    configs = (checkpoint.read_json("generation_config.json"), hf_config)
    for role, key in _ROLES.items():
        framing = added.get(role, [])
        candidates = framing + [id for config in configs for id in _ids(config, role, table.size)]
        if candidates:
            ids.setdefault(key, candidates[0])
        if role in ("bos", "eos"):
            wanted = settings.get(f"add_{role}_token")
            if framing and "pooling_type" in hf_config:
                wanted = True  # sentence-transformers goes by the post-processor alone.
            add = wanted if isinstance(wanted, bool) else role in added
            if add and role == "eos" and len(framing) == 1 and framing != [ids[key]]:
                # GGUF can append only its EOS. As in llama.cpp, the tokenizer's own ends a turn.
                displaced, ids[key] = [ids[key]], framing[0]
            if add and framing and framing != [ids[key]]:
                raise unsupported(path, f"a post-processor that adds {framing} as the {role} token")
            keys[f"add_{role}_token"] = add and key in ids

    listed = [id for config in configs for id in _ids(config, "eos", table.size)]
    ends = dict.fromkeys(displaced + listed)
    ids |= zip(_FURTHER_ENDS, (id for id in ends if id != ids["eos"]), strict=False)
    return keys | {f"{key}_token_id": id for key, id in ids.items()}


def stripping_keys(definition: Mapping[str, Any], size: int) -> dict[str, list[int]]:
    """The added tokens that swallow the white space on each side. llama.cpp has no such keys."""
    tokens = [token for token in definition.get("added_tokens") or [] if token["id"] < size]
    return {
        f"{side}_tokens": ids
        for side in ("lstrip", "rstrip")
        if (ids := [token["id"] for token in tokens if token.get(side)])
    }


def _ids(config: Mapping[str, Any], role: str, size: int) -> list[int]:
    given = config.get(f"{role}_token_id")
    listed = given if isinstance(given, list) else [given]
    return [id for id in listed if type(id) is int and 0 <= id < size]


def _framing(definition: Mapping[str, Any]) -> dict[str, list[int]]:
    """The ids that the post-processor puts before a text, under "bos", and after it."""
    added: dict[str, list[int]] = {}
    for step in steps(definition.get("post_processor")):
        if step["type"] in ("RobertaProcessing", "BertProcessing"):
            added = {"bos": [int(step["cls"][1])], "eos": [int(step["sep"][1])]}
        elif step["type"] == "TemplateProcessing":
            side = "bos"
            for item in step["single"]:
                if "Sequence" in item:
                    side = "eos"
                else:
                    ids = step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
                    added.setdefault(side, []).extend(map(int, ids))
    return added
