import msgspec
import pytest

from hotseat_engine.contract import PROTOCOL, ModelSize, Sizing
from hotseat_operator.api import protocol
from hotseat_operator.policy.lifecycle.sizing import sizing_from
from tests.operator.sizes import footprint

SIZING = Sizing(PROTOCOL, ModelSize("llama", "float32", None, footprint(50), footprint(50)))


def test_a_later_operator_reads_an_earlier_engines_size(monkeypatch):
    monkeypatch.setattr(protocol, "PROTOCOL", PROTOCOL + 1)
    monkeypatch.setattr("hotseat_operator.policy.lifecycle.sizing.PROTOCOL", PROTOCOL + 1)
    assert sizing_from(msgspec.json.encode(SIZING).decode(), "", 0) == SIZING


@pytest.mark.parametrize(
    ("output", "complaint", "status", "reason", "words"),
    [
        ('{"protocol": 99, "size": "of another shape"}', "", 0, "ProtocolMismatch", "speaks protocol 99"),
        ("", "usage\nhotseat-engine: error: no --nope", 2, "InvalidArguments", "spec.args: no --nope"),
        ("", "", 137, "SizingFailed", "status 137"),
    ],
)
def test_a_run_without_a_size_says_why(output, complaint, status, reason, words):
    problem = sizing_from(output, complaint, status).problem
    assert (problem.reason, words in problem.message) == (reason, True)
