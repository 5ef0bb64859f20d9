"""List or clear the models that were converted, and the repositories that were downloaded."""

import argparse

from ..errors import InputError
from ..hub.cache import clear_cache, list_cache
from . import reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "clear"], default="list", help="(default: list)")
    add("names", nargs="*", metavar="NAME", help="clear only what has this in its name")
    add("--downloads", action="store_true", help="clear downloads too, which other programs share")
    reports.add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    if clears := arguments.action == "clear":
        entries = clear_cache(arguments.names, downloads=arguments.downloads)
    elif arguments.names or arguments.downloads:
        raise InputError("Names and --downloads are for `llamaloom cache clear`.")
    else:
        entries = list_cache()
    if arguments.json:
        reports.print_json(entries)
        return 0
    reports.print_table([(e.name, e.kind, reports.megabytes(e.size), str(e.path)) for e in entries])
    total = reports.megabytes(sum(entry.size for entry in entries))
    print(f"Removed {total}." if clears else f"{total} in all.")
    return 0
