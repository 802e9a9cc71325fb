"""The life of a request in an API that exists only here, with a script in the place of the worker."""

import asyncio
import json
import os

import pytest
from fastapi import FastAPI

from hotseat_engine.contract import DRAINING, MARKS_HEADER, RESUME_FIELD
from hotseat_engine.front.apis.interface import GenerationApi
from hotseat_engine.front.http.generation import generation_routes
from hotseat_engine.front.inputs.sequences import fingerprint
from hotseat_engine.front.media.loader import ImageLoader
from hotseat_engine.front.outputs.events import Text
from hotseat_engine.front.prepare import prepare
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.request import GenerationRequest, RawPrompts, Stopping
from hotseat_engine.front.requests.validation import ModelRequest, resume_of
from hotseat_engine.ipc.messages import Generate, Token
from hotseat_shared.http.refusal import Refusal
from tests.engine.worker.inprocess import options_of

# The tiny model's tokens are bytes, so the second character takes two.
ANSWER = "aéb"


class Ask(ModelRequest):
    question: str
    at_most: int = 9
    stream: bool = True


def parse_ask(body):
    return GenerationRequest(
        body.model,
        RawPrompts("question", [body.question]),
        stopping=Stopping(body.at_most, max_tokens_param="at_most"),
        stream=body.stream,
        resume=resume_of(body),
    )


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Text))


class AskEncoder:
    """It has state: its last event repeats the whole text."""

    def __init__(self, body, info):
        self._text = ""

    def whole(self, choices, usage):
        return json.dumps([text_of(choices[0]), usage.completion_tokens]).encode()

    def start(self, usage):
        return b"event: start\n\n"

    def delta(self, delta, usage):
        self._text += (text := text_of(delta.events))
        return f"data: {text}\n\n".encode() if text else b""

    def end(self, usage):
        return f"event: end\ndata: {self._text} {usage.completion_tokens}\n\n".encode()


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    replica = Replica(
        options_of(tiny_model, "--device=cpu:64Mi", "--max-model-len=64", f"--state-dir={state_dir}")
    )
    prepared = replica.prepared = prepare(replica.options, [7], print)
    yield replica, prepared
    os.close(prepared.setup.vocabulary_fd)


async def ask(model, *, marks=False, drains_after=None, **body):
    replica, prepared = model
    journal, sent = replica.journal, []
    answer = prepared.tokenizer.encode(ANSWER, special=False)

    def run(request):
        entry = journal.entries[request]
        for at in range(len(entry.made), drains_after or len(answer)):
            journal.record([Token(request, answer[at], "length" if at == len(answer) - 1 else None, 0)])
        if drains_after:
            journal.refuse([entry], Refusal(503, "bye", code=DRAINING))

    def worker(message):
        if isinstance(message, Generate):
            asyncio.get_running_loop().call_soon(run, message.request_id)

    async def send(message):
        sent.append(message.get("body", b""))

    journal.connect(worker)
    app = FastAPI()
    api = GenerationApi("ask", "/ask", Ask, parse_ask, AskEncoder)
    app.include_router(generation_routes(replica, ImageLoader(replica.options), [api]))
    received = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": json.dumps({"question": "q"} | body).encode()})
    headers = [(MARKS_HEADER.lower().encode(), b"1")] if marks else []
    scope = {"type": "http", "method": "POST", "path": "/ask", "query_string": b"", "headers": headers}
    await app(scope, received.get, send)
    assert not journal.entries
    return b"".join(sent).decode()


def origin_in(stream):
    return json.loads(stream.partition(":mark ")[2].partition("\n")[0])["origin"]


async def test_a_parser_and_an_encoder_make_a_whole_response(model):
    assert json.loads(await ask(model, stream=False)) == [ANSWER, 4]


async def test_a_stream_has_no_marks_unless_a_gateway_asks(model):
    assert await ask(model) == "event: start\n\ndata: a\n\ndata: é\n\ndata: b\n\nevent: end\ndata: aéb 4\n\n"


async def test_marks_keep_their_wire_format_around_any_encoder(model):
    stream = await ask(model, marks=True)
    origin = origin_in(stream)
    assert list(origin) == ["id", "created", "seed", "fingerprint"]
    assert stream.replace(json.dumps(origin, separators=",:"), "ORIGIN") == (
        'event: start\n\ndata: a\n\n:mark {"tokens":[64],"origin":ORIGIN}\n\n'
        'data: é\n\n:mark {"tokens":[127,102]}\n\n'
        'data: b\n\nevent: end\ndata: aéb 4\n\n:mark {"last":true}\n\n'
    )


async def test_a_replica_that_drains_marks_its_error_as_declined(model):
    stream = await ask(model, marks=True, drains_after=2)
    assert stream.endswith('"code":"draining"}}\n\n:mark {"last":true,"declined":true}\n\n')


async def test_an_encoder_with_state_resumes_without_knowing_of_it(model):
    resume = {"origin": origin_in(await ask(model, marks=True)), "choices": {"0": {"tokens": [64]}}}
    assert await ask(model, **{RESUME_FIELD: resume}) == "data: é\n\ndata: b\n\nevent: end\ndata: aéb 4\n\n"


@pytest.mark.parametrize(("param", "value"), [("question", "q" * 70), ("at_most", 70)])
async def test_an_error_names_the_apis_own_parameter(model, param, value):
    with pytest.raises(Refusal) as refused:
        await ask(model, **{param: value})
    assert refused.value.param == param


def test_the_fingerprint_stays_the_same_so_that_streams_resume_across_releases():
    assert fingerprint("weights", [[1, 2], [3]]) == "d203d3a035a7b7b0"
