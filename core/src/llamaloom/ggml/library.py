"""Loads our copy of ggml, and keeps it apart from any other copy in the process."""

import _thread
import ctypes
import importlib
import json
import logging
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PluginError

Handle = Any
"""A cffi pointer. Outside this package it is opaque."""

_log = logging.getLogger("llamaloom.ggml")


@dataclass(frozen=True)
class Library:
    """One compiled shared library."""

    path: Path
    needs: tuple[str, ...]
    """The CPU features that it was compiled for."""


@dataclass(frozen=True)
class Build:
    """The manifest of the `native` folder that buildkit puts in a package."""

    ggml: str
    """The digest of the ggml source that it was compiled from."""
    libraries: dict[str, Library]

    @classmethod
    def read(cls, folder: Path) -> "Build":
        try:
            manifest = json.loads((folder / "build.json").read_bytes())
            libraries = {
                target: Library(folder / entry["file"], tuple(entry["needs"]))
                for target, entry in manifest["libraries"].items()
            }
            return cls(manifest["ggml"], libraries)
        except (OSError, ValueError, KeyError) as error:
            raise PluginError(
                f"{folder} does not hold compiled ggml libraries ({error}). "
                "Install the package again with pip, which compiles them."
            ) from error


def open_library(path: Path) -> Any:
    """Open one of our shared libraries, for the life of the process."""
    flags = 0
    if sys.platform == "linux":
        flags = os.RTLD_NOW | os.RTLD_LOCAL
        # llama-cpp-python exports its ggml to the whole process, where the loader looks first.
        # Only then is it worth deep binding, which also hides a replaced malloc from the library.
        if hasattr(ctypes.CDLL(None), "ggml_init"):
            flags |= getattr(os, "RTLD_DEEPBIND", 0)
    try:
        library = ffi.dlopen(str(path), flags)
    except OSError as error:
        raise PluginError(f"{error}. Install the package again on this machine.") from error
    _opened.append(library)
    return library


def text(pointer: Handle) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


def _forward_log(level: int, message: Handle, _: Handle) -> None:
    # Failures also come back as return values, which become exceptions.
    _log.debug("%s", text(message).rstrip(), extra={"failure": level == lib.GGML_LOG_LEVEL_ERROR})


def _resend_interrupt(_: object, error: BaseException, __: object) -> None:
    """cffi drops what a callback raises, and a signal's handler may run within one."""
    if isinstance(error, KeyboardInterrupt):
        number = next((one for one in error.args if isinstance(one, int)), signal.SIGINT)
        threading.Timer(0.01, _thread.interrupt_main, [number]).start()


def _install_log() -> Handle:
    try:
        callback = ffi.callback("ggml_log_callback", _forward_log, onerror=_resend_interrupt)
    except MemoryError:  # The system forbids the executable memory that a callback needs.
        return None
    lib.ggml_log_set(callback, ffi.NULL)
    return callback


_opened: list[Any] = []
BUILD = Build.read(Path(__file__).with_name("native"))
ffi: Any = importlib.import_module(".native.bindings", __package__).ffi
lib = open_library(BUILD.libraries["ggml-base"].path)
registry = open_library(BUILD.libraries["ggml"].path)
VERSION = text(lib.ggml_version())
_log_callback = _install_log()
