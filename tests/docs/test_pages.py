"""What can be checked in the manual without running it."""

import json
import re

import jsonschema
import pytest
import tomli

from benchmarks import chart
from llamaloom.cli import _INTERMIXED
from llamaloom.pipeline.schema import file_schema
from llamaloom.server.mcp import read_config
from tests.docs import PAGES, ROOT, arguments, blocks, commands, prose
from tests.surface import command_parser

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose(target))
            anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
            assert anchor in anchors, link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - listed == {"README.md"}


def test_the_chart_shows_the_table():
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text())


def test_every_command_parses():
    every = [arguments(command) for page in PAGES for command in commands(page)]
    assert len(every) > 40
    for name, *flags in every:
        parser = command_parser(name)
        parse = (
            parser.parse_known_intermixed_args if name in _INTERMIXED else parser.parse_known_args
        )
        assert parse(flags)[1] == [], (name, flags)


def test_files_of_settings_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("WIKI_TOKEN", "secret")
    schema = file_schema()
    schema["$defs"]["sampling"]["properties"]["top_a"] = {}  # The example plugin's.
    for page in PAGES:
        for table in map(tomli.loads, blocks(page, "toml")):
            if not table.keys() & {"project", "tool", "model_providers"}:  # Other programs' files.
                jsonschema.validate(table, schema)
        for text in blocks(page, "json"):
            if servers := next(iter(json.loads(text).values())) if page.stem == "page" else None:
                (tmp_path / "mcp.json").write_text(text)
                assert len(read_config(tmp_path / "mcp.json")) == len(servers)
