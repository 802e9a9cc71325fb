"""The agent's `/metrics`, against a stand-in nvidia-smi."""

import asyncio

import aiohttp

from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.health.measured import MeasuredWatch
from hotseat_operator.kube.runtime.side_ports import exporting
from tests.operator.health.test_watch import until
from tests.processes import free_port
from tests.standins.machine import GpuMachine


async def test_each_probe_is_timed_and_one_that_reads_nothing_counts_as_failed(tmp_path, monkeypatch):
    machine, port, counts = GpuMachine(tmp_path, 1).enter(monkeypatch), free_port(), []

    def probed():
        names = ("hotseat_agent_probe_seconds_count", "hotseat_agent_probe_failures_total")
        counts.append(tuple(map(watch.metrics.get_sample_value, names)))
        machine.set(says="NVIDIA-SMI has failed")

    watch = MeasuredWatch(HealthSettings.model_validate({"probeInterval": "10ms"}), probed)
    running = asyncio.create_task(watch.run(discover=False))
    await until(lambda: len(counts) >= 2)
    running.cancel()
    await asyncio.wait([running])
    assert counts[:2] == [(1, 0), (2, 1)]
    async with (
        exporting(watch.metrics, port=port, host="127.0.0.1"),
        aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as answer,
    ):
        assert "hotseat_agent_probe_seconds_bucket" in await answer.text()
