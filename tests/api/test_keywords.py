"""The typed keywords agree with the option models. typed_usage.py has what mypy makes of them."""

from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest

from llamaloom.api import keywords, params
from llamaloom.api.model_spec import sampling_models
from llamaloom.config.chat import ChatOptions
from llamaloom.config.engine import EngineOptions
from llamaloom.config.file import MODEL_OPTIONS
from llamaloom.config.options import RequestOptions

SAMPLING = [RequestOptions, *sampling_models()]
UNDECLARED = {"images", "logits_processor", "stopping_criteria", *params.SAMPLING_ALIASES}
ABSTRACT = {list: Sequence, dict: Mapping}


def alternatives(hint):
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [one for argument in arguments for one in alternatives(argument)]
    if origin is Literal:
        return [Literal[value] for value in arguments]
    return alternatives(arguments[0]) if origin is Annotated else [hint]


def covers(wide, narrow):
    def takes(a, b):
        if a is Any or a == b:
            return True
        origin = ABSTRACT.get(get_origin(b))
        return origin and get_origin(a) is origin and all(map(covers, get_args(a), get_args(b)))

    return all(any(takes(a, b) for a in alternatives(wide)) for b in alternatives(narrow))


def reads_other_forms(model, name):
    validators = model.__pydantic_decorators__.field_validators.values()
    before = any(name in one.info.fields and one.info.mode == "before" for one in validators)
    annotated = any(hasattr(one, "func") for one in model.model_fields[name].metadata)
    return before or annotated or name == "grammar"  # `params` reads a LlamaGrammar.


@pytest.mark.parametrize(
    ("typed", "models", "others"),
    [
        (keywords.EngineKeywords, [EngineOptions], set()),
        (keywords.ConfigKeywords, MODEL_OPTIONS, set()),
        (keywords.PromptKeywords, [ChatOptions], {"system"}),
        (keywords.GenerateKeywords, SAMPLING, UNDECLARED),
        (
            keywords.ChatKeywords,
            [*SAMPLING, ChatOptions],
            {"system", *UNDECLARED, *params.CHAT_ALIASES},
        ),
    ],
)
def test_each_option_is_a_keyword_of_its_type(typed, models, others):
    hints = get_type_hints(typed)
    owners = {name: model for model in models for name in model.model_fields if name != "n"}
    assert hints.keys() == owners.keys() | others, "Bring api/keywords.py up to date."
    assert not typed.__required_keys__
    for name, model in owners.items():
        declared = model.model_fields[name].annotation
        assert covers(hints[name], declared), f"{name} lacks a type of {declared}"
        if not reads_other_forms(model, name):
            extra = set(alternatives(hints[name])) - {NoneType}
            assert len(extra) == len(set(alternatives(declared)) - {NoneType}), (
                f"{name} is too wide"
            )
