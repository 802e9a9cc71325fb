"""A program that was written against a release finds every name that it uses."""

from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.txt"))


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("released", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_field_value_flag_route_metric_and_reason_is_still_there(released, today):
    assert sorted(set(released.read_text().splitlines()) - today) == []
