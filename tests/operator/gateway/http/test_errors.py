import gc
import weakref
from types import SimpleNamespace

from hotseat_operator.gateway.http.errors import error_responses
from hotseat_operator.gateway.record import RECORD
from hotseat_shared.http.refusal import Refusal


class Request(dict):
    path = "/v1/completions"


async def test_what_a_refused_request_held_is_freed_without_a_collection():
    held = []

    async def handle(request):
        body = {"a body"}
        held.append(weakref.ref(body))
        raise Refusal(404, "no such model")

    gc.disable()
    try:
        answer = await error_responses(Request({RECORD: SimpleNamespace()}), handle)
        assert (answer.status, held[0]()) == (404, None)
    finally:
        gc.enable()
