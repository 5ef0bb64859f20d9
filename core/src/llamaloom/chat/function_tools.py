"""Python functions as tools."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ..config.python_types import TYPE_ERRORS, for_pydantic
from ..errors import InputError


class _Untitled(GenerateJsonSchema):
    """A title repeats its parameter's name, and would cost tokens in each prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    """A function or method, with the tool definition that its signature and docstring give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        try:
            self._arguments = TypeAdapter[dict[str, Any]](_collector(function))
            schema = self._arguments.json_schema(schema_generator=_Untitled)
        except (*TYPE_ERRORS, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"The function {self.name} cannot be a tool: {cause}") from None
        description = inspect.getdoc(function) or ""
        self.definition = {"name": self.name, "description": description, "parameters": schema}

    def keywords(self, arguments: str) -> dict[str, Any]:
        """A call's JSON as values of the parameters' types, or else a `ValidationError`."""
        return self._arguments.validate_json(arguments)


def _collector(function: Callable[..., Any]) -> Any:
    """A function of the same parameters that returns them, so that validating runs nothing."""

    def collect(**keywords: Any) -> dict[str, Any]:
        return keywords

    parameters = []
    for one in inspect.signature(function, eval_str=True).parameters.values():
        if one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise ValueError(f"{one.name} is {one.kind.description}. A model names each argument.")
        hint = Any if one.annotation is one.empty else for_pydantic(one.annotation)
        parameters.append(one.replace(kind=one.KEYWORD_ONLY, annotation=hint))
    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {one.name: one.annotation for one in parameters}
    collect.__module__ = function.__module__
    return collect
