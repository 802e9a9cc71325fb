"""A stream of Responses or Messages goes on from any token, on another worker or another replica."""

import json
import re

import aiohttp
import anthropic
import openai
import pytest

from hotseat_engine.contract import DRAINING, MARKS_HEADER, RESUME_FIELD
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.apis.scripted_model import CITY, call, events_of, served

REPLY = "<think>Hm</think>é" + call("f", {"input": "a\n"})
ASKS = {
    "/v1/responses": {"input": "hi", "tools": [{"type": "custom", "name": "f"}]},
    "/v1/messages": {
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 200,
        "tools": [{"name": "f", "input_schema": CITY}],
    },
}


def timeless(stream):
    return re.sub(r'"completed_at":\d+', "", stream)


@pytest.mark.parametrize("path", ASKS)
async def test_an_engine_goes_on_from_every_mark_with_the_same_bytes(model, path):
    async def streamed(**more):
        body = ASKS[path] | {"stream": True} | more
        return re.split(
            r":mark (.*)\n\n",
            timeless((await model.post(path, body, model.both.engine, {MARKS_HEADER: "1"}))[1]),
        )

    model.replies = [REPLY]
    whole = await streamed()
    runs, marks = whole[::2], list(map(json.loads, whole[1::2]))
    assert len(marks) > 6
    tokens = []
    for count, mark in enumerate(marks[:-1], 1):
        tokens += mark["tokens"]
        resume = {"origin": marks[0]["origin"], "choices": {"0": {"tokens": tokens}}}
        assert "".join((await streamed(**{RESUME_FIELD: resume}))[::2]) == "".join(runs[count:])


@pytest.mark.parametrize("path", ASKS)
async def test_the_gateway_moves_a_stream_in_the_middle_of_a_call(model, prepared, tmp_path, path):
    async with served(prepared, tmp_path / "second") as second:
        model.replies, second.replies, model.most = [REPLY], [REPLY], REPLY.index("input")
        model.both.publish(model.both.engine, second.both.engine)
        url, journal = f"http://127.0.0.1:{model.both.gateway}{path}", model.both.replica.journal
        async with aiohttp.request("POST", url, json=ASKS[path] | {"model": "m", "stream": True}) as answer:
            stream = await answer.content.readuntil(b'"name":"f"')
            journal.refuse(journal.choices, Refusal(503, "it drains", code=DRAINING))
            events = events_of((stream + await answer.content.read()).decode())
        assert len(second.asked[0].tokens) > len(model.asked[0].tokens)
        unmoved = events_of((await second.post(path, ASKS[path] | {"stream": True}))[1])
    assert [(each["type"], each.get("delta"), each.get("sequence_number")) for each in events] == [
        (each["type"], each.get("delta"), each.get("sequence_number")) for each in unmoved
    ]


async def test_an_error_in_a_stream_is_raised_by_each_client(model):
    async def read(stream):
        async for _ in await stream:
            journal.refuse(journal.choices, Refusal(500, "it is poison", code="poison"))

    model.most, journal = 2, model.both.replica.journal
    with pytest.raises(openai.APIError, match="it is poison"):
        await read(model.openai.responses.create(model="m", input="hi", stream=True))
    with pytest.raises(anthropic.APIStatusError, match=r"api_error.*it is poison|it is poison.*api_error"):
        await read(model.anthropic.messages.create(model="m", stream=True, **ASKS["/v1/messages"]))


@pytest.mark.parametrize("lost", [False, True], ids=["the engine ends it", "the gateway ends it"])
async def test_a_response_that_fails_keeps_its_id_and_its_numbering(model, lost):
    model.most, journal = 2, model.both.replica.journal
    url, body = f"http://127.0.0.1:{model.both.gateway}/v1/responses", {"input": "hi", "stream": True}
    async with aiohttp.request("POST", url, json=body) as answer:
        stream = await answer.content.readuntil(b'"delta":"e"')
        if lost:
            model.both.publish(model.both.engine, task="embed")
        journal.refuse(journal.choices, Refusal(503, "it broke", code=DRAINING if lost else None))
        events = events_of((stream + await answer.content.read()).decode())
    assert [each["sequence_number"] for each in events] == [*range(len(events))]
    error, failed = events[-2], events[-1]["response"]
    assert failed == events[0]["response"] | {"status": "failed", "error": failed["error"]}
    assert failed["error"]["code"] == error["code"] == ("wrong_task" if lost else "server_error")
