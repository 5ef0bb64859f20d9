"""Finds the chat templates, wherever a version of transformers has put them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .files import TEMPLATE_FOLDER, interpreting, read_json, read_text


def template_keys(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    templates = _named(settings, folder / "tokenizer_config.json")
    if not templates:
        path = folder / "chat_template.json"
        templates = _named(read_json(path), path)
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja")):
        templates[path.stem] = read_text(path)

    keys: dict[str, Any] = {}
    if default := templates.pop("default", ""):
        keys["tokenizer.chat_template"] = default
    others = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if text}
    if others:
        keys["tokenizer.chat_templates"] = list(others)
    return keys | {f"tokenizer.chat_template.{n}": t for n, t in others.items()}


def _named(content: Mapping[str, Any], path: Path) -> dict[str, str]:
    given = content.get("chat_template") or {}
    with interpreting(path):
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        templates = {"default": given} if isinstance(given, str) else given
        if not all(isinstance(part, str) for entry in templates.items() for part in entry):
            raise ValueError("its chat_template is not text")
        return dict(templates)
