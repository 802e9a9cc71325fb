"""What `hotseat status` prints."""

from rich.console import Console

from hotseat_operator.api.model_deployment import AdapterStatus
from hotseat_operator.api.overview import ModelOverview, Overview
from hotseat_operator.cli.tables import overview_tables


def test_a_hundred_ready_adapters_take_one_row_and_a_failed_one_has_its_cause():
    adapters = [AdapterStatus(name=f"a{index}", state="Ready") for index in range(100)]
    adapters.append(
        AdapterStatus(name="bad", state="Failed", reason="InvalidAdapter", message="[it is cut off]")
    )
    facts = {"ready": True, "reason": "AdapterFailed", "message": "adapter bad failed", "replicas": []}
    overview = Overview(
        gpus=[], models=[ModelOverview(name="m", namespace="default", adapters=adapters, **facts)]
    )
    with (console := Console(width=200)).capture() as shown:
        console.print(overview_tables(overview))
    assert [" ".join(line.split()) for line in shown.get().splitlines()[-2:]] == [
        "a0, a1, a2, a3, a4, a5, a6, a7 and 92 more m Ready -",
        "bad m Failed InvalidAdapter: [it is cut off]",
    ]
