"""`hotseat up`, and so its engine, under `ulimit -n 1024`."""

import asyncio
import contextlib
import json
from collections import Counter

import aiohttp
import psutil
import pytest
import yaml

from hotseat_shared.http.sockets import allow_many_connections
from tests.operator.resources import manifest
from tests.processes import BIN, serving

CLIENTS = 1100
LIMITED = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def up(tmp_path_factory, tiny_model):
    allow_many_connections()
    folder = tmp_path_factory.mktemp("files")
    (folder / "m.yaml").write_text(
        yaml.safe_dump(manifest(model=str(tiny_model), args=["--step-timeout=120"]))
    )
    flags = ["-f", folder / "m.yaml", "--device=cpu:256Mi", "--allowed-origins=http://localhost:3000/"]
    with serving(folder, "python", "-c", LIMITED, BIN / "hotseat", "up", *flags) as up:
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        yield up


@pytest.mark.parametrize(("door", "admitted"), [("gateway", 395), ("engine", 790)])
async def test_requests_within_the_file_limit_are_served_and_the_rest_are_refused_at_once(up, door, admitted):
    url = (
        up.url if door == "gateway" else json.loads(up.http("/status")[1])["models"][0]["replicas"][0]["url"]
    )
    statuses, worker = Counter(), up.worker

    async def ask():
        async with client.post("/v1/completions", json={"prompt": [1], "max_tokens": 1}) as answer:
            assert answer.status == 200 or "ulimit -n" in await answer.text()
            statuses[answer.status] += 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:
        # No request ends while the worker is stopped, so they are all open together.
        worker.suspend()
        try:
            asking = asyncio.gather(*(ask() for _ in range(CLIENTS)))
            while statuses[429] < CLIENTS - admitted and not asking.done():
                await asyncio.sleep(0.05)
            async with client.get("/metrics") as scrape:
                assert scrape.status == 200
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()
        await asking
        assert statuses == {200: admitted, 429: CLIENTS - admitted}
        # These clients are still there, and those that keep their connections leave room for others.
        assert (await asyncio.to_thread(up.http, "/v1/completions", {"prompt": "a"}))[0] == 200
    assert "Traceback" not in up.log.read_text()


async def test_up_takes_the_origins_of_web_pages(up):
    async with aiohttp.request(
        "GET", f"{up.url}/v1/models", headers={"Origin": "http://localhost:3000"}
    ) as answer:
        assert answer.headers["Access-Control-Allow-Origin"] == "http://localhost:3000"
