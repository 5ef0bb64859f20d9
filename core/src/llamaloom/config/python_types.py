"""Validators and JSON Schemas for the types of users' programs."""

import sys
import typing
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from typing_extensions import NotRequired, Required, TypedDict, get_type_hints

TYPE_ERRORS = PydanticUserError, PydanticUndefinedAnnotation, NameError, RecursionError
"""What a type raises if JSON cannot describe it."""


def is_type(value: object) -> bool:
    """Whether it is a class, or a form such as `list[City]`."""
    return isinstance(value, type) or get_origin(value) is not None


def type_adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(for_pydantic(hint))


def for_pydantic(hint: Any) -> Any:
    """The same type with typing_extensions' TypedDict, which pydantic needs before Python 3.12."""
    if sys.version_info < (3, 12) and typing.is_typeddict(hint):
        fields = {}
        for name, kind in get_type_hints(hint, include_extras=True).items():
            marker: object = get_origin(kind)
            settled = name in hint.__required_keys__ or marker in (Required, NotRequired)
            fields[name] = for_pydantic(kind if settled else NotRequired[kind])
        return TypedDict(hint.__name__, fields)  # type: ignore[operator]
    arguments = tuple(map(for_pydantic, get_args(hint)))
    if arguments == get_args(hint):
        return hint
    origin: Any = Union if get_origin(hint) is UnionType else get_origin(hint)
    return origin[arguments if len(arguments) > 1 else arguments[0]]
