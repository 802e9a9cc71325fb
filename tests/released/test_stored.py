"""What a release has stored or sent still opens, whole. Its own code wrote the samples."""

import fcntl
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from hotseat_engine.contract import MARKS_HEADER, RESUME_FIELD, Report, Sizing
from hotseat_operator.api import protocol
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter import ledger
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.placement.choice import Bounds
from tests.models import write_tiny_model
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest
from tests.processes import engine_alone, serving
from tests.standins.machine import GpuMachine

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.txt"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

# For each sample: how it is opened, and then written again.
READERS = {
    "ledger.json": lambda text: json.loads(ledger.encode(ledger.decode(text, "lease-uid"))),
    "bounds.json": lambda text: msgspec.to_builtins(msgspec.json.decode(text, type=Bounds)),
    "report.json": lambda text: json.loads(msgspec.json.encode(protocol.read(text, Report))),
    "size.json": lambda text: json.loads(msgspec.json.encode(protocol.read(text, Sizing))),
    "modeldeployment.json": lambda text: ModelDeployment.model_validate_json(text).dump(),
    "up-state/gpus/*.json": lambda text: SharedGPU.model_validate_json(text).dump(),
}


def kept_of(stored, opened):
    """What was opened, without the fields that later versions have added."""
    if isinstance(stored, dict):
        return {name: kept_of(value, opened[name]) for name, value in stored.items() if name in opened}
    if isinstance(stored, list):
        return [kept_of(*pair) for pair in zip(stored, opened, strict=True)]
    return opened


@pytest.mark.parametrize("pattern", READERS)
def test_a_sample_opens_with_every_value(release, pattern):
    texts = [file.read_text() for file in release.glob(pattern)]
    assert texts
    for text in texts:
        assert kept_of(json.loads(text), READERS[pattern](text)) == json.loads(text)


def test_a_stored_sizing_still_counts_for_its_spec(release):
    model = ModelDeployment.model_validate_json((release / "modeldeployment.json").read_text())
    assert sizing_inputs(model) == model.status.sizing.inputs


def test_up_keeps_the_cordons_of_a_state_folder(release, tmp_path):
    shutil.copytree(release / "up-state", tmp_path / "state")
    models = write(tmp_path, manifest("m", model=str(write_tiny_model(tmp_path / "m"))))
    with serving(tmp_path, "hotseat", "up", "-f", models, **GpuMachine(tmp_path, 3).environment) as up:
        gpus = up.wait_until(lambda: status(up)["gpus"])
    # The first has a fault on record, a person has cordoned the second, and the third is new.
    assert [gpu["cordoned"] for gpu in gpus] == [True, True, False]


def test_an_engine_honours_a_booking_in_a_state_folder_until_its_holder_ends(release, tmp_path):
    (booking,) = shutil.copytree(release / "engine-state", tmp_path / "state").glob("*/*.share")
    holder = json.loads(booking.read_text())["holder"]
    command = ["hotseat-engine", "serve", write_tiny_model(tmp_path / "m"), "--device=cpu:64Mi"]
    with booking.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with serving(tmp_path, *command, "--wake-timeout=300") as engine:
            engine.wait_until(lambda: f"{holder} has 64Mi" in engine.log.read_text())
            assert engine.http("/health")[0] == 503
            held.close()
            engine.wait_until(lambda: engine.http("/health")[0] == 200)


def test_an_engine_goes_on_with_a_stream_as_the_released_engine_did(release, tmp_path):
    rest = (release / "stream.txt").read_text().partition(":mark ")[2]
    mark, _, rest = rest.partition("\n\n")
    first = json.loads(mark)
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    body |= {"temperature": 0, "max_tokens": 8}
    body[RESUME_FIELD] = {"origin": first["origin"], "choices": {"0": {"tokens": first["tokens"]}}}
    with engine_alone(
        tmp_path, write_tiny_model(tmp_path / "m", legible=True), "--device=cpu:64Mi"
    ) as engine:
        _, resumed = engine.http("/v1/chat/completions", body, **{MARKS_HEADER: "1"})

    def events(stream):
        return [line for line in stream.splitlines() if line.startswith("data: ")]

    assert events(resumed) == events(rest)
