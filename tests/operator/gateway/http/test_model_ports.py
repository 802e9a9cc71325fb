"""The port at which a model's own Service reaches a gateway."""

import asyncio
import json
import socket

import aiohttp
import pytest

from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.policy.lifecycle.inputs import adapter_inputs
from tests.operator.gateway.fleet import running
from tests.operator.resources import manifest, model
from tests.processes import free_port

ADAPTERS = [{"name": "sql", "model": "org/sql"}]


def route(fleet, key, port):
    namespace, name = key.split("/")
    replica = {"pod": "0", "gpus": [], "state": "Awake", "url": f"{fleet.replicas_url}/{key}"}
    inputs = adapter_inputs(model(adapters=ADAPTERS).spec.adapters[0])
    status = {"replicas": [replica], "adapters": [{"name": "sql", "state": "Ready", "inputs": inputs}]}
    body = manifest(name, namespace, adapters=ADAPTERS, serviceRouting="gateway")
    fleet.put("ModelDeployment", body | {"status": status | {"gatewayPort": port}})


async def until_listening(port, listening=True):
    async with asyncio.timeout(10):
        while True:
            with socket.socket() as probe:
                if (probe.connect_ex(("127.0.0.1", port)) == 0) == listening:
                    return
            await asyncio.sleep(0.01)


async def through_a_service(fleet):
    """From now on the fleet is called at the port of blue/chat, which has two neighbours."""
    for key in ("blue/other", "red/chat", "blue/chat"):
        route(fleet, key, port := free_port())
        await until_listening(port)
    fleet.url = f"http://127.0.0.1:{port}"
    return port


async def test_a_port_reaches_only_its_model_and_that_models_adapters():
    async with running() as fleet:
        await through_a_service(fleet)
        for name in ("chat", "sql", "blue/chat", "blue/chat/sql", None):
            assert await fleet.reaches(name) == "blue/chat"
        for name in ("other", "blue/other", "red/chat", "red/sql", "blue/other/sql"):
            assert await fleet.reaches(name) == 404
        _, text, _ = await fleet.call("/v1/completions", body={"model": "other"}, Host="other.blue.svc")
        assert json.loads(text)["error"]["message"].endswith("known models: chat, sql")
        assert [each["id"] for each in (await fleet.read("/v1/models"))["data"]] == ["chat", "sql"]


async def test_a_port_serves_nothing_that_tells_of_other_models():
    async with running() as fleet:
        await through_a_service(fleet)
        for path in ("/", "/status", "/activity", "/metrics", "/v1/files", "/v1/batches", "/v1/models/other"):
            assert (await fleet.call(path))[0] == 404, path
        assert (await fleet.call("/health"))[0] == 200


async def test_a_port_asks_for_a_key_that_reaches_its_models_namespace():
    keys = [Key.parse(line) for line in (b"all", b"blue namespaces=blue", b"red namespaces=red")]
    async with running(lambda: keys) as fleet:
        await through_a_service(fleet)
        reached = [await fleet.reaches("chat", key) for key in (None, "wrong", "red", "blue", "all")]
        assert reached == [401, 401, 404, "blue/chat", "blue/chat"]


async def test_a_connection_keeps_its_model_when_its_port_goes_to_another():
    async with running() as fleet, aiohttp.ClientSession() as kept_alive:

        async def status():
            async with kept_alive.post(f"{fleet.url}/v1/completions", json={}) as answer:
                await answer.read()
                return answer.status

        port = await through_a_service(fleet)
        assert await status() == 200
        fleet.delete("blue/chat")
        await until_listening(port, listening=False)
        route(fleet, "red/new", port)
        await until_listening(port)
        assert (await fleet.reaches(None), await status()) == ("red/new", 400)


async def test_a_port_that_is_in_use_is_opened_once_it_is_free(caplog):
    async with running() as fleet:
        with socket.create_server(("127.0.0.1", 0)) as squatter:
            route(fleet, "blue/chat", port := squatter.getsockname()[1])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(until_listening(port, listening=False), 0.1)
        assert f"cannot listen on port {port} for the Service of blue/chat" in caplog.text
        await until_listening(port)
