"""Gateways as processes of their own, which are killed, as is their database."""

import contextlib
import subprocess
import sys

import openai
import psutil
import pytest

from hotseat_operator.store.database import Database
from tests.batching import ENDED, ended, jsonl, results, submit, when
from tests.operator.gateway.batches.served import Replicas, gateway_in_thread
from tests.processes import ROOT, Server, anonymous_memory, wait_for


@contextlib.contextmanager
def gateway(url, claim_seconds=2):
    command = [sys.executable, "-m", "tests.operator.gateway.batches.served", str(url), str(claim_seconds)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
    ) as process:
        try:
            yield Server(process, process.stdout.readline().strip(), None)
        finally:
            process.kill()


def answers(api):
    with contextlib.suppress(openai.InternalServerError):
        return api.batches.list()


def test_each_line_has_one_result_through_the_kill_of_the_database_and_of_a_gateway(postgres):
    url = postgres.new_database()
    bodies = [{"model": "ab"[index % 2], "prompt": str(index), "seconds": 0.5} for index in range(384)]
    with gateway(url) as first, contextlib.ExitStack() as stack:
        batch = when(first.api, submit(first.api, bodies), lambda now: now.request_counts.completed)
        second, _ = stack.enter_context(gateway_in_thread(Replicas(), Database.postgresql(url.encode)))
        api = Server(None, second.url, None).api

        postgres.kill()
        while_down = answers(api)
        postgres.start()
        assert while_down is None
        wait_for(lambda: answers(api) is not None)
        assert (
            when(api, batch, lambda now: now.request_counts.completed > 64, pause=0.2).status == "in_progress"
        )
        first.process.kill()

        batch = ended(api, batch, pause=0.2)
        output, _ = results(api, batch)
    assert [line["response"]["body"]["text"] for line in output] == [body["prompt"] for body in bodies]
    assert len({line["response"]["body"]["port"] for line in output}) == 2
    assert (batch.status, batch.usage.output_tokens) == ("completed", 2 * len(bodies))


@pytest.mark.long
def test_a_large_batch_takes_flat_memory_and_outlives_a_kill_in_each_stage(tmp_path):
    """The whole 50,000 lines take minutes, so `benchmarks/batch.py` runs those."""
    count, store = 2000, tmp_path / "store.sqlite"
    content = jsonl([{"model": "a", "prompt": f"{index:8}" * 12500} for index in range(count)])
    growth, batch = [], None

    def run_until(condition):
        nonlocal batch
        with gateway(store) as server:
            api, process = server.api, psutil.Process(server.process.pid)
            api.batches.list()
            floor, batch = anonymous_memory(process), batch or submit(api, content)

            def watch(now):
                growth.append(anonymous_memory(process) - floor)
                return condition(now)

            batch = when(api, batch, watch, seconds=300)
            return results(api, batch) if batch.status in ENDED else None

    run_until(lambda now: now.status == "validating" and store.stat().st_size > 1.2 * len(content))
    run_until(lambda now: now.request_counts.completed > count / 2)
    run_until(lambda now: now.status == "finalizing")
    output, _ = run_until(lambda now: now.status in ENDED)
    assert [int(line["response"]["body"]["text"][:8]) for line in output] == list(range(count))
    assert max(growth) < len(content) / 2
