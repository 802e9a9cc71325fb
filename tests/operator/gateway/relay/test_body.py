import json

import pytest

from hotseat_operator.gateway.relay.body import Body

LONG = json.dumps({"model": "a", "prompt": "}" * 2**19}).encode()


@pytest.mark.parametrize(
    "content", [b"{}", b" { \n} \n", b'{"a": {}}', b'{"model": "a", "b": NaN}\r\n', LONG], ids=len
)
async def test_a_replica_gets_the_clients_fields_and_the_gateways_in_place_of_those(content):
    data, length = Body.parse(content).overridden({"model": "m"})
    sent = data if isinstance(data, bytes) else b"".join([part async for part in data])
    assert (json.loads(sent), len(sent)) == (json.loads(content) | {"model": "m"}, length)


@pytest.mark.parametrize(("value", "streamed"), [(b"true", True), (b"null", False), (b"1", False)])
def test_only_true_asks_for_a_stream(value, streamed):
    assert Body.parse(b'{"stream": %b}' % value).stream is streamed
