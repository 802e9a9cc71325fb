"""How the gateway reads a replica's stream."""

import asyncio
import itertools

import msgspec
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.contract import MARK, Mark
from hotseat_operator.gateway.relay.stream import MarkReader
from tests.operator.gateway.fleet import running

RUNS = [
    (b": waiting\n\n", Mark()),
    (b'data: "a"\n\ndata: ":mark "\n\n', Mark(1, [7, 8])),
    (b"data: [DONE]\n\n", Mark(last=True)),
]
MARKED = b"".join(events + MARK + msgspec.json.encode(mark) + b"\n\n" for events, mark in RUNS)


@given(st.sets(st.integers(0, len(MARKED))))
def test_the_runs_do_not_depend_on_how_the_stream_is_cut(cuts):
    runs, pieces = MarkReader(), itertools.pairwise([0, *sorted(cuts), len(MARKED)])
    assert [run for start, end in pieces for run in runs.feed(MARKED[start:end])] == RUNS


async def test_one_connection_serves_stream_after_stream_though_each_ends_after_its_last_mark():
    peers = []

    async def answer(request):
        peers.append(request.get_extra_info("peername"))
        await request.read()
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(MARKED)
        await asyncio.sleep(0.02)
        return response

    async with running(answer=answer) as fleet:
        fleet.apply("a/m")
        texts = {(await fleet.call("/v1/completions", body={"stream": True}))[1] for _ in range(3)}
    assert (texts, len(set(peers))) == ({b"".join(events for events, _ in RUNS).decode()}, 1)
