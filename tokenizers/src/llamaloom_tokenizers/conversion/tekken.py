"""Reads Mistral's tekken.json: control tokens, and then tiktoken's ranks."""

import base64
from typing import Any

from llamaloom.hookspecs import CheckpointFiles, TokenKind

from . import VocabularyConverter
from .definition import show
from .pretokenizers import recognise
from .table import TokenTable, unsupported
from .tiktoken import from_ranks

_FILE = "tekken.json"
# fmt: off
_UNLISTED = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)
"""The control tokens of the files that list none."""
# fmt: on
_ROLES = {"unknown": "<unk>", "bos": "<s>", "eos": "</s>", "padding": "<pad>"}
_TEMPLATES = {"v3": "mistral-v3-tekken"} | dict.fromkeys(("v7", "v11", "v13"), "mistral-v7-tekken")


class TekkenConverter(VocabularyConverter):
    """The converter of Mistral's checkpoints that have no tokenizer.json."""

    files = (_FILE,)

    def read_vocabulary(
        self, checkpoint: CheckpointFiles, tokens: TokenTable
    ) -> dict[str, Any] | None:
        if checkpoint.read_json("tokenizer.json") or not (content := checkpoint.read_json(_FILE)):
            return None
        with checkpoint.interpreting(_FILE):
            config = content["config"]
            split = {"type": "Split", "pattern": {"Regex": config["pattern"]}}
            if not (pre := recognise([split | {"behavior": "Isolated"}], ignore_merges=True)):
                raise unsupported(
                    checkpoint.folder / _FILE, f"the pattern {show(config['pattern'])}"
                )
            listed = {one["rank"]: one["token_str"] for one in content.get("special_tokens") or ()}
            names, first = (
                listed or dict(enumerate(_UNLISTED)),
                config["default_num_special_tokens"],
            )
            for id in range(first):
                tokens.put(id, names.get(id, f"<SPECIAL_{id}>"), TokenKind.CONTROL)
            ranks = {
                base64.b64decode(one["token_bytes"], validate=True): one["rank"]
                for one in content["vocab"][: config["default_vocab_size"] - first]
            }
            keys = {"model": "gpt2", "pre": pre, "merges": from_ranks(ranks, tokens, first)}
            ids = {text: id for id, text in names.items()}
            keys |= {f"{role}_token_id": ids[text] for role, text in _ROLES.items() if text in ids}
            if template := _TEMPLATES.get(config.get("version")):
                keys["chat_template"] = template
        return keys | {"add_space_prefix": False, "add_bos_token": True}
