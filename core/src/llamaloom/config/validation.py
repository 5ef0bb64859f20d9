"""Turns pydantic's findings into one readable sentence."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import InputError

_Model = TypeVar("_Model", bound=BaseModel)


def describe(error: ValidationError, *, prefix: str = "") -> str:
    """Every problem, with the name and the value that caused it. `prefix` goes before names."""
    problems = []
    for problem in error.errors():
        name = prefix + str(problem["loc"][0]) if problem["loc"] else ""
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "missing":
            problems.append(f"{name} is missing")
        elif problem["type"] == "extra_forbidden":
            problems.append(f"{name} is not an option")
        elif name:
            problems.append(f"{name} is {problem['input']!r:.80} ({message})")
        else:
            problems.append(message)
    return "; ".join(problems)


def validate(model: type[_Model], values: Mapping[str, Any]) -> _Model:
    """Check options that a user gave."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"Invalid option: {describe(error)}.") from None
