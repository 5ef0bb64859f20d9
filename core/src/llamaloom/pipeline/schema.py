"""The JSON Schema of the TOML file, for editors. It knows the plugins that are installed."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from ..api.model_spec import sampling_models
from ..config.file import MODEL_OPTIONS, VERSION
from ..config.records import InputOptions, OutputOptions
from ..config.server import ServerOptions
from ..plugins import installed_plugins
from .definition import SAMPLING_NEEDS

_DROPPED = {"flags", "file_flags", "off", "metavar", "scaled", "title"}
_TEXT, _SAMPLING = {"type": "string"}, {"$ref": "#/$defs/sampling"}
_FILES = {"type": ["string", "array", "object"]}
"""Adapters have several short forms."""


def file_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def table(models: Iterable[type[BaseModel]], **more: Any) -> dict[str, Any]:
        properties, required = dict(more), []
        for model in models:
            schema = model.model_json_schema()
            definitions.update(schema.get("$defs", {}))
            required += schema.get("required", [])
            properties |= {name: _as_written(one) for name, one in schema["properties"].items()}
        closed = {"type": "object", "additionalProperties": False, "properties": properties}
        return closed | {"required": required}

    source = _TEXT | {"description": "a path, or a Hugging Face owner/name[:QUANT]"}
    model = table(MODEL_OPTIONS, source=source, sampling=_SAMPLING)
    model["required"] = ["source"]
    for name in "lora", "control_vector":
        model["properties"][name] = _FILES | {
            "description": model["properties"][name]["description"]
        }
    catalog, steps = installed_plugins().steps, []
    for name in catalog.names:
        kind = catalog.load(name)
        shared: dict[str, Any] = {"uses": {"const": name, "description": kind.__doc__ or name}}
        if kind.needs:
            shared["model"] = _TEXT | {"description": "the name of a table under models"}
        if kind.needs in SAMPLING_NEEDS:
            shared["sampling"] = _SAMPLING
        chosen = {"properties": {"uses": {"const": name}}, "required": ["uses"]}
        steps.append({"if": chosen, "then": table([kind], **shared)})
    step = {"type": "object", "required": ["uses"], "properties": {"uses": {"enum": catalog.names}}}
    properties = {
        "version": {"const": VERSION},
        "plugins": model["properties"]["plugins"],
        "models": {"type": "object", "additionalProperties": model},
        "steps": {"type": "array", "items": step | {"allOf": steps}},
        "input": {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}, table([InputOptions])]},
        "output": {"anyOf": [_TEXT, table([OutputOptions])]},
        "server": table([ServerOptions]),
    }
    definitions["sampling"] = table(sampling_models())
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A llamaloom file of models and steps",
        "type": "object",
        "additionalProperties": False,
        "properties": properties,
        "$defs": definitions,
    }


def _as_written(schema: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, and what a flag takes as one text may be one here too."""
    kept = {k: v for k, v in schema.items() if k not in _DROPPED and v is not None}
    notes = {key: kept.pop(key) for key in ("description", "default") if key in kept}
    forms = [form for form in kept.get("anyOf", [kept]) if form != {"type": "null"}]
    listed = any(form.get("type") in ("array", "object") for form in forms)
    if listed and schema.get("flags") and _TEXT not in forms:
        forms.append(_TEXT)
    return notes | (forms[0] if len(forms) == 1 else {"anyOf": forms})
