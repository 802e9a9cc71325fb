"""Adapters under `hotseat up`, with real engines."""

import asyncio

import aiohttp
import openai
import pytest

from hotseat_operator.api.conditions import find
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.gateway.server import gateway
from hotseat_operator.local.devices import choose_devices
from hotseat_operator.local.gpus import Gpus
from hotseat_operator.local.machine import Machine
from hotseat_operator.local.platform import MemoryPlatform
from tests.adapters import write_tiny_adapter
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest, model
from tests.processes import free_port, serving
from tests.standins.hub import COMMIT, mirror


def test_a_quantized_model_serves_a_hundred_adapters_and_the_bad_ones_fail_alone(tmp_path):
    folders = [str(write_tiny_adapter(tmp_path / f"lora-{seed}", seed=seed)) for seed in range(3)]
    sources = {f"a{index}": folders[index % 2] for index in range(100)} | {
        "hub": "org/lora",
        "dora": str(write_tiny_adapter(tmp_path / "dora", use_dora=True)),
        "claimed": "pvc://loras/a",
    }
    spec = {
        "model": str(write_tiny_model(tmp_path / "m")),
        "quantization": "fp8",
        "adapters": [{"name": name, "model": source} for name, source in sources.items()],
        "args": ["--max-loras=2", "--lora-modules", f"flagged={folders[2]}"],
    }
    command = ["hotseat", "up", "-f", write(tmp_path, manifest(**spec)), "--device=cpu:64Mi"]
    with (
        mirror({"org/lora": tmp_path / "lora-2"}) as (endpoint, _),
        serving(tmp_path, *command, HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path / "cache")) as up,
    ):
        # The first request comes before there is a replica.
        up.wait_until(lambda: up.http("/health"))
        answers = {name: ask(up.api, 0, model=name) for name in ("a99", "a0", "a1", "hub", "flagged", "m")}
        assert (answers["a99"], answers["flagged"]) == (answers["a1"], answers["hub"])
        assert len(set(answers.values())) == 4
        assert [card.id for card in up.api.models.list()] == ["m", *sources, "flagged"]

        up.wait_until(lambda: "Ready: m." in up.log.read_text())
        (shown,) = status(up)["models"]
        adapters = {each["name"]: each for each in shown["adapters"]}
        failures = {name: each["reason"] for name, each in adapters.items() if each["state"] != "Ready"}
        assert failures == {"dora": "UnsupportedAdapter", "claimed": "Unsupported"}
        assert (shown["ready"], adapters["hub"]["resolvedRevision"]) == (True, COMMIT)
        assert "use_dora" in hotseat("status", "--url", up.url).stdout
        with pytest.raises(openai.InternalServerError, match="use_dora"):
            ask(up.api, 0, model="dora")


@pytest.mark.long
async def test_a_running_replica_takes_adapters_up_to_the_room_that_it_has(tmp_path):
    devices = await choose_devices(["cpu:64Mi"], 10, [])
    # Two slots for the largest adapter take 4Mi, which the device has and the model may not.
    base = {
        "model": str(write_tiny_model(tmp_path / "m")),
        "gpu": {"maxMemory": "4Mi"},
        "args": ["--max-loras=2"],
    }
    ranks, port = {"first": 4, "second": 32, "huge": 512}, free_port()
    for seed, (name, rank) in enumerate(ranks.items()):
        write_tiny_adapter(tmp_path / name, seed=seed, rank=rank)

    async def text(name):
        body = {"model": name, "prompt": "Hello", "temperature": 0, "max_tokens": 16}
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as answer:
            said = await answer.json()
        return said["choices"][0]["text"] if answer.ok else said["error"]["code"]

    def apply(**folders):
        adapters = [{"name": name, "model": str(tmp_path / at)} for name, at in folders.items()]
        machine.apply(model(**base, adapters=adapters))

    async with Fleet.running(platform := MemoryPlatform()) as fleet, asyncio.TaskGroup() as tasks:
        gpus = Gpus(devices, HealthSettings(), tmp_path)
        machine = Machine(gpus, fleet, platform, tmp_path, lambda: None, requested=[], models=[])
        running = tasks.create_task(machine.run())
        async with gateway(machine.directory, "127.0.0.1", port):
            apply()
            plain = await text("m")
            incarnation = fleet.report("default/m-0").incarnation
            apply(a="first")
            first = await text("a")
            apply(a="second", b="first", c="huge")
            assert len({plain, first, await text("a")}) == 3
            assert [await text(name) for name in "bcm"] == [first, "adapter_failed", plain]
            degraded = find(machine.directory.models["default/m"].status.conditions, "Degraded")
            assert "adapter c" in degraded.message
            apply()
            assert [await text(name) for name in "am"] == ["model_not_found", plain]
            assert fleet.report("default/m-0").incarnation == incarnation
        running.cancel()
