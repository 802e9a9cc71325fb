"""A model that scales to zero under `hotseat up`."""

import pytest

from tests.asking import ask
from tests.batching import ended, submit
from tests.models import write_tiny_model
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest
from tests.processes import serving

pytestmark = pytest.mark.long


def test_a_request_or_a_batch_wakes_a_model_that_has_no_process_before_and_after(tmp_path):
    terms = {"minReplicas": 0, "scaleDownAfter": "1s"}
    file = write(tmp_path, manifest(model=str(write_tiny_model(tmp_path / "m")), autoscaling=terms))
    with serving(tmp_path, "hotseat", "up", "-f", file, "--device=cpu:64Mi") as up:

        def until_at_zero():
            up.wait_until(lambda: status(up)["models"][0]["reason"] == "Idle" and not up.descendants())

        until_at_zero()
        (card,) = up.api.models.list().data
        assert (card.task, card.max_model_len > 0) == ("generate", True)
        assert ask(up.api, 1).completion_tokens == 24
        until_at_zero()
        batch = submit(up.api, [{"model": "m", "prompt": "a", "max_tokens": 2}], "/v1/completions")
        assert ended(up.api, batch).request_counts.completed == 1
        until_at_zero()
