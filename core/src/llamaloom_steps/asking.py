"""The steps that put a prompt to a language model."""

import functools
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from llamaloom.errors import InputError
from llamaloom.hookspecs import Message, Record, Step, StepModel
from llamaloom.hookspecs.templates import Expression, Template


def _distinct(choices: list[str]) -> list[str]:
    if len(set(choices)) < len(choices) or not all(choices):
        raise ValueError("should all differ, and none be empty")
    return choices


Choices = Annotated[list[str], Field(min_length=1), AfterValidator(_distinct)]


class _Asking(Step):
    prompt: Template = Field(description="the user's message, with {{ field }} for a record's")
    system: Template | None = Field(None, description="the system message")
    images: Template | list[Template] = Field(
        [], description="the image files to show before the prompt, such as {{ path }}"
    )

    def messages(self, record: Record) -> list[Message]:
        parts = ("system", self.system), ("user", self.prompt)
        messages: list[Message] = [
            {"role": role, "content": str(template.render(record))}
            for role, template in parts
            if template is not None
        ]
        templates = self.images if isinstance(self.images, list) else [self.images]
        if images := [image for template in templates for image in _images(template, record)]:
            text = {"type": "text", "text": messages[-1]["content"]}
            messages[-1]["content"] = [*({"type": "image", "image": one} for one in images), text]
        return messages


_expression = functools.cache(Expression)


def _images(template: Template, record: Record) -> list[str | bytes]:
    """A template that is one `{{ }}` keeps its value, which may be a list or an image's bytes."""
    is_value = re.fullmatch(r"\{\{[^{}]*\}\}", template)
    value = _expression(template).evaluate(record) if is_value else str(template.render(record))
    if isinstance(value, str) and not value.strip():
        if template.required:
            raise InputError(f"{template} names no image. If that may be, add | default('').")
        return []
    # Hugging Face's data sets hold an image as its bytes and its path.
    listed = value if isinstance(value, list) else [value]
    images: list[Any] = [
        one.get("bytes") or one.get("path") if type(one) is dict else one for one in listed
    ]
    if not all(isinstance(one, str | bytes) for one in images):
        raise InputError(f"{template} is {value!r:.40}. Give a file's name, or a list of them.")
    return images


class ChatStep(_Asking):
    """A step that gives the model's reply to a chat prompt."""

    needs = "chat"

    choices: Choices | None = Field(None, description="the answer is one of these")

    def sampling_options(self) -> dict[str, Any]:
        return {"choices": self.choices} if self.choices else {}

    async def run(self, record: Record, model: StepModel) -> Record:
        return {self.name: await model.chat(self.messages(record))}


class Complete(Step):
    """A step that continues a text, with no chat template."""

    needs = "complete"

    prompt: Template = Field(description="the text, with {{ field }} for a record's")
    choices: Choices | None = Field(None, description="it goes on with one of these")

    def sampling_options(self) -> dict[str, Any]:
        return {"choices": self.choices} if self.choices else {}

    async def run(self, record: Record, model: StepModel) -> Record:
        return {self.name: await model.complete(self.prompt.render(record))}


class Extract(_Asking):
    """A step that generates a JSON value that fits a schema."""

    needs = "chat"

    shape: dict[str, Any] | str = Field(
        alias="schema", description="a JSON Schema: a table, JSON, or the path of a JSON file"
    )

    @field_validator("shape")
    @classmethod
    def _read(cls, given: Any, info: ValidationInfo) -> Any:
        try:
            if isinstance(given, str) and not given.lstrip().startswith("{"):
                given = ((info.context or {})["folder"] / given).read_bytes()
            schema = given if isinstance(given, dict) else json.loads(given)
        except OSError as error:
            raise ValueError(f"{error.filename} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is no JSON: {error}") from None
        if not isinstance(schema, dict):
            raise ValueError("should be a JSON object")
        return schema

    def sampling_options(self) -> dict[str, Any]:
        return {"json_schema": self.shape}

    async def run(self, record: Record, model: StepModel) -> Record:
        answer = await model.chat(self.messages(record))
        try:
            return {self.name: json.loads(answer)}
        except ValueError:
            raise InputError(f"The answer stops within its JSON: {answer[-40:]!r}.") from None


class Classify(_Asking):
    """A step that gives the likeliest choice, and each one's probability in NAME_probabilities."""

    needs = "weigh"

    choices: Choices = Field(description="the labels, as the answer would start")

    def columns(self) -> list[str]:
        return [self.name, f"{self.name}_probabilities"]

    async def run(self, record: Record, model: StepModel) -> Record:
        chances = await model.weigh(self.messages(record), self.choices)
        best = self.choices[chances.index(max(chances))]
        values = best, dict(zip(self.choices, chances, strict=True))
        return dict(zip(self.columns(), values, strict=True))
