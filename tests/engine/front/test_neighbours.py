"""Under `hotseat up`, on a stand-in GPU with room for one load, nobody keeps the GPU through a fault."""

from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.processes import serving
from tests.standins import cuda_worker
from tests.standins.cuda_runtime import UUIDS
from tests.standins.libcuda import ILLEGAL_ADDRESS
from tests.standins.machine import GpuMachine


def test_a_neighbour_gets_the_gpu_back_from_a_load_that_hangs_and_outlives_a_poisoned_context(tmp_path):
    machine = GpuMachine(tmp_path, 1, memory_mib=2688)
    machine.set(0, uuid=UUIDS[0])
    saboteur = machine.sabotage
    environment = machine.environment | cuda_worker.environment(machine.folder, saboteur)
    args = {"good": [], "hanging": ["--kernels=reference", "--load-timeout=2"]}
    least = ["--max-num-seqs=1", "--max-num-batched-tokens=8"]
    models = [
        manifest(
            name,
            model=str(write_tiny_model(tmp_path / name)),
            dtype="float16",
            maxModelLen=16,
            args=least + own,
        )
        for name, own in args.items()
    ]
    saboteur.plan({"when": "pin", "model": "/hanging/", "sleep": 3600})

    def answer(model):
        return ask(up.api, 0, model=model, prompt="abc", tokens=3)

    def model(name):
        return next(each for each in status(up)["models"] if each["name"] == name)

    with serving(tmp_path, "hotseat", "up", "-f", write(tmp_path, *models), **environment) as up:
        up.wait_until(lambda: model("good")["ready"])
        hangs = saboteur.struck
        up.wait_until(lambda: saboteur.struck > hangs)
        assert states(up)["good"] != ["Awake"]
        expected = answer("good")
        up.wait_until(lambda: "while loading (pinning host memory). If it" in str(model("hanging")))
        assert states(up)["hanging"] == ["Failed"]

        saboteur.plan({"model": "/good/", "position": 4, "given": "triton", "poison": ILLEGAL_ADDRESS})
        assert (answer("good"), saboteur.struck) == (expected, [1])
        up.wait_until(lambda: "KernelsFailed" in str(model("good")) and model("hanging")["ready"])
        assert answer("hanging") == expected
