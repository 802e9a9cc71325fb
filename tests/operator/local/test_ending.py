"""What the log says of a request that the end of `hotseat up` cuts off."""

import asyncio
import logging

import aiohttp
import pytest

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.server import gateway
from tests.operator.resources import manifest
from tests.processes import free_port


async def test_a_request_that_ctrl_c_cuts_off_is_not_blamed_on_its_client(caplog):
    caplog.set_level(logging.INFO, "hotseat_operator")
    directory, recorder, port = Directory(), Recorder(), free_port()
    directory.put(ModelDeployment.model_validate(manifest()))
    async with (
        gateway(directory, "127.0.0.1", port, recorder=recorder) as abort,
        aiohttp.ClientSession() as client,
    ):
        held = asyncio.ensure_future(
            client.post(f"http://127.0.0.1:{port}/v1/completions", json={"model": "m"})
        )
        while not recorder.open:
            await asyncio.sleep(0.01)
        abort()
        with pytest.raises(aiohttp.ClientError):
            await held
    assert "answered 503 (gateway_stopped)" in caplog.text
