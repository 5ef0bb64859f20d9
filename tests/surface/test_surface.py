"""A program written for one release works in all later ones."""

import pytest

from tests import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_that_was_released_has_gone_or_changed(current):
    assert sorted(surface.recorded() - current) == []


def test_nothing_becomes_public_by_accident(current):
    new = sorted(current - surface.recorded())
    assert new == [], "If these are meant to be public for good, run python -m tests.surface"
