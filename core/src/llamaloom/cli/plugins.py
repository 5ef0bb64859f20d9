"""List the installed plugins and devices. The exit status is 1 if any plugin cannot be used."""

import argparse
from collections.abc import Callable
from typing import Any

from .. import __version__
from ..errors import GgmlMismatchError, LlamaloomError, PluginError
from ..ggml.library import BUILD, VERSION
from ..plugins import Catalog, Plugins, installed_plugins
from ..plugins.backends import UnusableBackendError, start_backend
from . import COMMANDS

_STATUS: dict[type, str] = {GgmlMismatchError: "other ggml", UnusableBackendError: "cannot run"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags."""


def execute(arguments: argparse.Namespace) -> int:
    plugins = installed_plugins()
    converters = plugins.tokenizer_converters
    print(f"llamaloom {__version__}, ggml {VERSION} (source {BUILD.ggml[:12]})")
    usable = [
        show_backends(),
        _show(
            plugins.architectures, lambda name: list(plugins.architectures.load(name).hf_classes)
        ),
        _show(plugins.tokenizers, lambda name: [plugins.tokenizers.load(name).__name__]),
        _show(plugins.samplers, lambda name: list(plugins.samplers.load(name).model_fields)),
        _show(plugins.chat_formats, lambda name: list(plugins.chat_formats.load(name).signs)),
        _show(plugins.steps, lambda name: plugins.steps.load(name).table_keys()),
        _show(plugins.chat_templates, lambda name: [plugins.chat_templates.load(name).__name__]),
        _show(plugins.drafters, lambda name: [plugins.drafters.load(name).__name__]),
        _show(converters, lambda name: list(converters.load(name).files)),
        _show(plugins.quant_rules, lambda name: [plugins.quant_rules.load(name).__name__]),
        _show(plugins.commands, lambda name: _command(plugins, name)),
        _show(plugins.routes, lambda name: _route(plugins, name)),
    ]
    if plugins.failures:
        print("\nBroken plugins")
        for failure in plugins.failures:
            print(f"  {failure}")
    return 0 if all(usable) and not plugins.failures else 1


def show_backends() -> bool:
    plugins = installed_plugins()
    return _show(plugins.backends, lambda name: _devices(plugins, name))


def _devices(plugins: Plugins, name: str) -> list[str]:
    backend, devices = start_backend(plugins, name)
    details = [] if devices else ["the devices of the workers that --rpc names"]
    for device in devices:
        features = device.features
        facts = ": ".join(filter(None, (device.library, " ".join(features))))
        if device.has_memory:
            facts = "{:,} of {:,} MiB free".format(*(size >> 20 for size in device.room()))
        details.append(f"{device.name}: {device.description} ({facts})")
        provided = {
            "products": backend.products(features),
            "attention": backend.attention(features),
        }
        details += [f"{kernels.name} {kind}" for kind, kernels in provided.items() if kernels]
    return details


def _command(plugins: Plugins, name: str) -> list[str]:
    if name in COMMANDS:
        raise plugins.commands.broken(name, PluginError("llamaloom has that command already"))
    return [plugins.commands.load(name).__name__]


def _route(plugins: Plugins, path: str) -> list[str]:
    from ..server.app import ROUTERS
    from ..server.routes.plugins import load_route

    return [load_route(plugins, path, ROUTERS).method]


def _show(catalog: Catalog[Any], details: Callable[[str], list[str]]) -> bool:
    print(f"\n{catalog.kind.capitalize()}s")
    if not catalog.offers:
        print("  none installed")
    usable = True
    for name in catalog.names:
        offers = catalog.offers[name]
        try:
            status, detail = "ok", ", ".join(details(name))
        except LlamaloomError as error:
            usable = False
            status = "duplicate" if len(offers) > 1 else _STATUS.get(type(error), "broken")
            detail = str(error)
        print(f"  {name:<14} {status:<10} {offers[0].distribution:<25} {detail}".rstrip())
    return usable
