"""Finds a chat template by its name, in the model's metadata or among the plugins."""

from collections.abc import Mapping, Sequence

from ..errors import ChatTemplateError, UnsupportedError, did_you_mean
from ..plugins import Plugins


class UnknownFormatError(ChatTemplateError, UnsupportedError):
    """A chat format's name is not among the named templates."""


def named_template(
    name: str, metadata: Mapping[str, object], plugins: Plugins
) -> tuple[str, Sequence[str]]:
    """A name's Jinja and stop strings. `chat_template.NAME` is one in the model's metadata."""
    own = metadata.get(f"tokenizer.{name}".removesuffix(".default"))
    if name.startswith("chat_template.") and isinstance(own, str):
        return own, ()
    catalog = plugins.chat_templates
    if name not in catalog.offers:
        raise UnknownFormatError(
            f"The chat format {name!r:.40} is not supported.{did_you_mean(name, catalog.names)} "
            "Leave it out for the model's own template, or give Jinja or one of the installed "
            f"names: {', '.join(catalog.names) or 'none'}.{catalog.suspects}"
        )
    template = catalog.load(name)
    source, stop = getattr(template, "source", None), template.stop
    if not (isinstance(source, str) and isinstance(stop, tuple | list)):
        raise catalog.broken(name, TypeError("source must be a text, and stop a tuple of texts"))
    return source, stop
