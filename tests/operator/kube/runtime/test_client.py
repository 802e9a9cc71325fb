import socket

import pytest

from hotseat_operator.kube.runtime import client as kube


async def test_a_server_that_never_answers_is_said_to_time_out(monkeypatch):
    monkeypatch.setattr(kube, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        configuration = kube.client.Configuration(f"http://127.0.0.1:{mute.getsockname()[1]}")
        async with kube.Client(configuration) as client:
            with pytest.raises(kube.ApiError, match=r"no answer from .*: timed out") as failure:
                await client.get(kube.NODES, None, "n")
    assert failure.value.status == 0
