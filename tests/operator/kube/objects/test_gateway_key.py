"""The Secret that the operator and the gateways share."""

import asyncio

from hotseat_operator.kube.objects import gateway_key
from hotseat_operator.kube.objects.gateway_key import SECRET, GatewayKey
from tests.operator.kube.pods.test_control_key import delete, put, stored
from tests.operator.kube.programs.test_operator import OWNER, ApiServer, until


async def test_both_sides_agree_on_the_key_through_a_deletion_and_a_rotation(monkeypatch):
    for name in ("_CHECK_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(gateway_key, name, 0.01)
    api, announced = ApiServer([]), []
    gateway, operator = GatewayKey(api, "hotseat"), GatewayKey(api, "hotseat")
    running = asyncio.gather(gateway.follow(), operator.keep(OWNER, announced.append))
    await until(lambda: gateway.key)
    await delete(api, SECRET)
    await until(lambda: stored(api, SECRET))
    assert set(announced) == {gateway.key} == {stored(api, SECRET)["key"]}
    await put(api, SECRET, key=b"another")
    await until(lambda: gateway.key == announced[-1] == b"another")
    running.cancel()
