"""A light key's first token, while another key has 2,000 requests queued for the same model.

The target is one of the heavy key's run times: the time from such a request's first token to its last. The
heavy key's requests fill every slot in one run, and all the KV in the other.
"""

import argparse
import asyncio
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import yaml

from hotseat_operator.bench.client import connected
from hotseat_shared.http.sockets import allow_many_connections
from tests.models import SMOL_135M
from tests.operator.resources import manifest
from tests.processes import serving, total

RUNS = {"Every slot": ["--max-num-seqs=16"], "All the KV": ["--num-gpu-blocks-override=64"]}
HEAVY_TOKENS, LIGHT_TOKENS = 64, 4


async def measure(up, queued, probes):
    """Returns the queue's length, the light key's first tokens alone and beside it, and the run times."""

    def waiting():
        return total(up.http("/metrics", Authorization="Bearer light")[1], "vllm:num_requests_waiting")

    async def first_tokens(name):
        times = []
        for number in range(probes):
            answer = await light.stream("m", f"{name} {number}", max_tokens=LIGHT_TOKENS, **settings)
            times.append(answer.arrivals[0])
            await asyncio.sleep(0.2)
        return times

    async def keep_one_open(number):
        while True:
            answer = await heavy.stream("m", f"{number}. Tell a story.", max_tokens=HEAVY_TOKENS, **settings)
            run_times.append(answer.ended - answer.arrivals[0])

    settings, run_times = {"chat": False, "ignore_eos": True}, []
    async with (
        connected(up.url, api_key="light", timeout=600) as light,
        connected(up.url, api_key="heavy", timeout=3600) as heavy,
        asyncio.TaskGroup() as tasks,
    ):
        alone = await first_tokens("Alone")
        # Those that run come on top of those that are queued.
        flood = [tasks.create_task(keep_one_open(number)) for number in range(queued + 128)]
        # If the model is faster than its clients, many requests are on their way and the queue stays shorter.
        depth = 0
        while len(run_times) < queued and (not run_times or depth < queued):
            await asyncio.sleep(0.5)
            depth = await asyncio.to_thread(waiting)
        beside = await first_tokens("Beside")
        for task in flood:
            task.cancel()
    return depth, alone, beside, run_times


@contextlib.contextmanager
def served(model, flags):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        file = Path(scratch) / "m.yaml"
        file.write_text(yaml.safe_dump(manifest(model=model, maxModelLen=1024, args=flags)))
        arguments = ["up", "-f", file, "--device=cpu:1Gi", "--api-key=light", "--api-key=heavy"]
        up = stack.enter_context(serving(file.parent, "hotseat", *arguments))
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        yield up
        # It prints its log as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--queued", type=int, default=2000)
    parser.add_argument("--probes", type=int, default=20)
    options = parser.parse_args()
    allow_many_connections()
    print("| The heavy key fills | Queued | Its run time | First token alone | Beside it | At the most |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, flags in RUNS.items():
        with served(options.model, flags) as up:
            depth, alone, beside, run_times = asyncio.run(measure(up, options.queued, options.probes))
        figures = *map(statistics.median, (run_times, alone, beside)), max(beside)
        print(f"| {name} | {depth:,.0f} |", *(f"{each:.2f} s |" for each in figures))
    print("Times are medians. The target is the light key's first token within one run time.")


if __name__ == "__main__":
    main()
