"""Reads the examples out of the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")


def blocks(page, *languages):
    return [text for kind, text in _BLOCK.findall(page.read_text()) if kind in languages]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(page):
    """Each line for the shell that calls llamaloom, from that call's pipeline on."""
    shell = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    typed = re.findall(r"(?m)^\$ (.*)", "".join(blocks(page, "console")))
    parts = (part.strip() for line in (*shell, *typed) for part in line.split("&&"))
    return [part for part in parts if re.search(r"(^|\| )llamaloom ", part)]


def arguments(command):
    words = shlex.split(re.sub(r" [<>] \S+", "", command), comments=True)
    return words[words.index("llamaloom") + 1 :]
