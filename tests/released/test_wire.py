"""What a released engine or operator has sent or stored keeps its spelling."""

from pathlib import Path

import pytest

from hotseat_engine.contract import Mark, Order, Report, Resume, Sizing
from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.policy.placement.choice import Bounds
from tests.released.wire import wire_lines

RELEASES = sorted(Path(__file__).parent.glob("*/wire.txt"))


@pytest.mark.parametrize("released", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_tag_and_field_keeps_its_spelling(released):
    today = wire_lines(
        order=Order, report=Report, sizing=Sizing, mark=Mark, resume=Resume, ledger=Ledger, bounds=Bounds
    )
    assert set(released.read_text().splitlines()) - today == set()
