import pytest

from hotseat_operator.gateway.batches import runner


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr(runner, "BUSY_SECONDS", 0.1)
    monkeypatch.setattr(runner, "IDLE_SECONDS", 1)
