"""GPUs fail under Qwen3-VL, with experts over several GPUs, images and structured output.

One rank meets a launch failure, and two of eight GPUs then show `ERR!`. The engine's own part is replayed in
tests/engine/front/workers/test_ranks.py too, and a cluster's in e2e/test_health.py.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.front.workers.test_ranks import structured_answers
from tests.engine.vision_models import save_vision
from tests.operator.local.machines import status, write
from tests.operator.local.test_cordons import LAUNCH_FAILURE, cordoned
from tests.operator.resources import manifest
from tests.processes import gone, serving
from tests.standins.machine import GpuMachine


def gpus_of_the_model(up):
    shown = status(up)
    names = [gpu["name"] for gpu in shown["gpus"]]
    return [names.index(name) for replica in shown["models"][0]["replicas"] for name in replica["gpus"]]


@pytest.mark.long
def test_two_gpus_die_under_images_and_every_answer_completes_on_the_others(tmp_path):
    save_vision("qwen3-vl moe", tmp_path / "m")
    machine = GpuMachine(tmp_path, 8)
    args = ["--enable-expert-parallel", "--max-num-batched-tokens=128"]
    file = write(tmp_path, manifest(model=str(tmp_path / "m"), gpu={"count": 4}, args=args))
    command = ["hotseat", "up", "-f", file, "--health=probeInterval=1s"]
    with serving(tmp_path, *command, **machine.environment) as up:
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        expected, sick, processes = structured_answers(up), gpus_of_the_model(up)[2:], up.descendants("serve")
        assert all(json.loads(each).keys() == {"sick", "rank"} for each in expected)
        processes += up.workers

        machine.sabotage.plan(LAUNCH_FAILURE | {"rank": 2, "seed": 1, "times": 1})
        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(structured_answers, up)
            up.wait_until(lambda: machine.sabotage.struck[0])
            machine.set(*sick, power="ERR!")
            assert answers.result() == expected
        up.wait_until(lambda: cordoned(up) == sorted(sick))
        assert structured_answers(up) == expected
        up.wait_until(lambda: not {*sick} & {*gpus_of_the_model(up)})
        up.wait_until(lambda: gone(processes) and not any(status(up)["gpus"][at]["bookings"] for at in sick))
        assert len(up.workers) == 4
