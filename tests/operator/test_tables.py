"""What `hotseat status` prints."""

from rich.console import Console

from hotseat_operator.api.model_deployment import AdapterStatus
from hotseat_operator.api.views.overview import ModelOverview, Overview
from hotseat_operator.cli.tables import overview_tables


def lines_of(overview):
    with (console := Console(width=200)).capture() as shown:
        console.print(overview_tables(overview))
    return [" ".join(line.split()) for line in shown.get().splitlines() if line.strip()]


def test_a_hundred_ready_adapters_take_one_row_and_a_failed_one_has_its_cause():
    adapters = [AdapterStatus(name=f"a{index}", state="Ready") for index in range(100)]
    adapters.append(
        AdapterStatus(name="bad", state="Failed", reason="InvalidAdapter", message="[it is cut off]")
    )
    facts = {"ready": True, "reason": "AdapterFailed", "message": "adapter bad failed", "replicas": []}
    overview = Overview(
        gpus=[], models=[ModelOverview(name="m", namespace="default", adapters=adapters, **facts)]
    )
    assert lines_of(overview)[-2:] == [
        "a0, a1, a2, a3, a4, a5, a6, a7 and 92 more m Ready -",
        "bad m Failed InvalidAdapter: [it is cut off]",
    ]


def test_it_shows_a_stuck_rollout_a_model_at_zero_a_gpu_outside_the_pool_and_a_warning():
    gpu = {
        "name": "g",
        "uuid": "",
        "product": "A",
        "capacityBytes": 1024,
        "health": "healthy",
        "cordoned": False,
    }
    gpu |= {"pooled": False, "message": "its node is drained", "transitions": 0, "bookings": []}
    replica = {"pod": "p", "gpus": ["g"], "state": "Awake", "requests": 1, "draining": True}
    models = [
        {
            "name": "s",
            "reason": "InvalidArguments",
            "message": "bad flag",
            "rollout": "Stuck",
            "replicas": [replica],
        },
        {
            "name": "z",
            "reason": "Idle",
            "message": "at zero",
            "rollout": "Complete",
            "note": "a note",
            "replicas": [],
        },
    ]
    models = [each | {"namespace": "default", "ready": True} for each in models]
    assert lines_of(
        Overview.model_validate({"gpus": [gpu], "models": models, "warning": "no operator leads"})
    ) == [
        "Warning: no operator leads",
        "GPU PRODUCT BOOKED HEALTH TURNS HOLDER WAITING",
        "g A 0/1Ki healthy, not pooled 0 - -",
        "MODEL READY STATE GPU GRANT REQUESTS TASK ROLLOUT",
        "s yes Awake, draining g 0 1 - Stuck",
        "z yes Idle - - - - Complete",
        "g: its node is drained.",
        "s: bad flag",
        "z: a note",
    ]
