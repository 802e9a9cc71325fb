"""An API that the gateway knows only by its entry in the table of routes."""

import json

import pytest
from aiohttp import web

from hotseat_engine.contract import DRAINING, RESUME_FIELD
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import MODEL_ROUTES, ModelRoute
from tests.operator.gateway.fleet import running
from tests.operator.resources import manifest

ORIGIN = {"id": "a", "created": 1, "seed": 2, "fingerprint": "f"}


class PlainErrors:
    """It writes an error as its code alone."""

    def body(self, refusal):
        return refusal.code.encode()

    def event(self, refusal, sent=None):
        return b"event: error\ndata: " + self.body(refusal) + b"\n\n"

    def read_body(self, status, body):
        return Refusal(status, "", code=body.decode())

    def read_event(self, status, event):
        return self.read_body(status, event.split()[-1])


@pytest.fixture(autouse=True)
def route(monkeypatch):
    monkeypatch.setitem(MODEL_ROUTES, "/other", ModelRoute(PlainErrors(), streams=True))


def marked(events, **mark):
    return events + b":mark " + json.dumps(mark).encode() + b"\n\n"


async def streamed(second_response):
    """What a client gets if the replica drains after one token, and what the next attempt resumes from."""
    draining = PlainErrors().event(Refusal(503, "", code=DRAINING))
    first = marked(b"event: a\n\n", tokens=[7], origin=ORIGIN) + marked(draining, last=True, declined=True)
    responses, resumes = [web.Response(body=first), second_response], []

    async def answer(request):
        resumes.append((await request.json())[RESUME_FIELD])
        return responses.pop(0)

    async with running(answer=answer) as fleet:
        fleet.apply("a/m")
        return (await fleet.call("/other", body={"stream": True}))[1], resumes[1]


async def test_its_stream_resumes_after_a_replica_declines_in_its_own_words():
    text, resume = await streamed(web.Response(body=marked(b"event: b\n\n", last=True)))
    assert text == "event: a\n\nevent: b\n\n"
    assert resume == {"origin": ORIGIN, "choices": {"0": {"tokens": [7], "finished": False}}}


async def test_its_stream_ends_with_its_own_error_event():
    text, _ = await streamed(web.Response(status=500, body=b"poison"))
    assert text == "event: a\n\nevent: error\ndata: poison\n\n"


async def test_the_gateways_own_refusal_has_its_format():
    async with running() as fleet:
        assert (await fleet.call("/other", body={"model": "none"}))[:2] == (404, "model_not_found")


async def test_an_engine_that_is_older_than_the_api_is_passed_over_or_named():
    async def answer(request):
        if request.match_info["name"] == "new":
            return web.json_response({"by": "new"})
        error = {"message": "Not Found: POST /v1/messages", "type": "invalid_request_error", "code": None}
        return web.json_response({"error": error}, status=404)

    async def asked(**states):
        replicas = [
            {"pod": name, "gpus": [], "state": state, "url": f"{fleet.replicas_url}/a/{name}"}
            for name, state in states.items()
        ]
        fleet.put("ModelDeployment", manifest("m") | {"status": {"replicas": replicas}})
        return await fleet.call("/v1/messages", body={"model": "m"})

    async with running(answer=answer) as fleet:
        assert (await asked(old="Awake", new="Asleep"))[:2] == (200, '{"by": "new"}')
        status, text, headers = await asked(old="Awake")
    assert (status, headers["x-should-retry"]) == (501, "false")
    assert "older than /v1/messages" in text
