"""Usage, from replicas' receipts to the store, the routes, the metrics and the command."""

import asyncio
import contextlib
import csv
import json
import time

import aiohttp
import pytest
from aiohttp import web

from hotseat_operator.gateway.accounts import usage_writer
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.views import usage as routes
from hotseat_operator.simulator.trace import read_trace
from hotseat_operator.store import usage
from hotseat_operator.store.database import Database, StoreUnavailable
from hotseat_operator.store.retention import sweep
from hotseat_shared.http.refusal import Refusal
from tests.operator.commands import hotseat
from tests.operator.gateway.fleet import running
from tests.operator.gateway.test_keys import keyed
from tests.processes import total

KEYS = keyed(b"admin name=admin", b"red name==1+1 namespaces=red", b"any name==1+1", b"slow name=slow rpm=99")
RECEIPT = {"prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 3, "seconds": {"decode": 0.5}}


async def answer(request):
    body = await request.json()
    if body.get("old"):
        return web.json_response({"usage": {"prompt_tokens": 7, "completion_tokens": 2}})
    if not body.get("stream"):
        return web.json_response(
            {}, status=body.get("status", 200), headers={"Hotseat-Receipt": json.dumps(RECEIPT)}
        )
    await (response := web.StreamResponse()).prepare(request)
    for mark in ({"tokens": [1], "receipt": RECEIPT | {"output_tokens": 1}}, {"tokens": [2, 3, 4, 5]}):
        await response.write(b"data: 1\n\n:mark %b\n\n" % json.dumps(mark).encode())
    return await asyncio.Future()


@contextlib.asynccontextmanager
async def serving(database):
    async with running(KEYS, answer, database=database) as fleet:
        for key in ("default/m", "red/coder"):
            fleet.apply(key)
        yield fleet


@pytest.fixture
async def fleet(tmp_path):
    async with serving(Database.sqlite(tmp_path / "store")) as fleet:
        yield fleet


async def ask(fleet, key, model="m", **body):
    return (await fleet.call("/v1/completions", key, {"model": model, **body}))[0]


async def totals(fleet, key="admin"):
    return [tuple(row.values()) for row in (await fleet.read("/usage", key))["data"]]


async def command(fleet, *flags, key="admin"):
    return await asyncio.to_thread(hotseat, "usage", "--url", fleet.url, "--api-key", key, *flags)


def row(number, age=0.0, **fields):
    blank = usage.Row(f"{number:x}", time.time() - age, "admin", "default/m", "/", 200, False, 5, 0, 1, 0.1)
    return blank._replace(**fields)


async def test_each_request_counts_once_and_a_limited_key_sees_only_its_own(database):
    async with serving(database) as fleet:
        for key, model in [("admin", "m"), ("admin", "m"), ("red", "coder"), ("any", "m"), ("slow", "m")]:
            await ask(fleet, key, model)
        assert [await ask(fleet, "admin", status=400), await ask(fleet, "admin", "absent")] == [400, 404]
        for path in ("/tokenize", "/v1/messages/count_tokens"):
            assert (await fleet.call(path, "admin", {"model": "m"}))[0] == 200
        one = 1, 0, 10, 4, 3
        assert await totals(fleet) == [
            ("=1+1", "default/m", *one),
            ("=1+1", "red/coder", *one),
            ("admin", "default/m", 2, 1, 20, 8, 6),
            ("slow", "default/m", *one),
        ]
        assert await totals(fleet, "red") == [("=1+1", "red/coder", *one)]
        assert await totals(fleet, "slow") == [("slow", "default/m", *one)]
        assert [len((await fleet.read("/usage/trace", key))["data"]) for key in ("admin", "red", "slow")] == [
            5,
            1,
            1,
        ]


async def test_a_stream_that_its_client_leaves_counts_what_it_has_had(fleet):
    body, headers = {"model": "m", "stream": True}, {"x-api-key": "admin"}
    async with aiohttp.request("POST", f"{fleet.url}/v1/completions", json=body, headers=headers) as stream:
        for _ in range(2):
            await stream.content.readuntil(b"\n\n")
    while not (counted := await totals(fleet)):
        await asyncio.sleep(0.01)
    assert counted == [("admin", "default/m", 1, 0, 10, 4, 5)]


async def test_a_batchs_line_counts_once_however_often_it_is_turned_away(tmp_path):
    recorder, database = Recorder(), Database.sqlite(tmp_path / "store")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        async with recorder.exporting(database, None):
            gone = Refusal(404, "deleted", code="model_not_found")
            for refusal in (Refusal(429, "full"), Refusal(503, "late"), gone, None):
                with contextlib.suppress(Refusal), recorder.batch_line("/v1/completions", "ann") as record:
                    recorder.addressed(record, "a/m")
                    if refusal:
                        raise refusal
                    record.tally.read_header(json.dumps(RECEIPT), served=True)
        assert await database.run(usage.totals, None, 0, time.time()) == {("ann", "a/m"): [1, 0, 10, 4, 3]}
    assert not recorder.open


async def test_an_engine_that_gives_no_receipts_is_counted_by_its_answer(fleet):
    await ask(fleet, "admin", old=True)
    assert await totals(fleet) == [("admin", "default/m", 1, 0, 7, 0, 2)]


async def test_the_store_has_no_prompt_and_no_key_and_gets_the_last_requests_at_the_end(tmp_path):
    async with running(keyed(b"sesame"), answer, database=Database.sqlite(tmp_path / "store")) as fleet:
        fleet.apply("a/m")
        await ask(fleet, "sesame", prompt="private", user="private")
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert [word in stored for word in (b"a/m", b"sesame", b"private")] == [True, False, False]


async def test_requests_go_on_without_the_database_and_a_bounded_number_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_writer, "MOST_UNWRITTEN", 3)
    async with serving(Database.sqlite(tmp_path / "unmounted" / "store")) as fleet:
        assert [await ask(fleet, "admin") for _ in range(5)] == [200] * 5
        assert "database is not available" in (await command(fleet)).stderr
        (tmp_path / "unmounted").mkdir()
        assert await totals(fleet) == [("admin", "default/m", 3, 0, 30, 12, 9)]
        assert total((await fleet.call("/metrics", "admin"))[1], "hotseat_gateway_dropped_usage_total") == 2


async def test_rows_are_written_unasked_and_once_even_if_a_commit_is_not_confirmed(database, monkeypatch):
    run, tries, confirmed = database.run, [], asyncio.Event()

    async def doubtful(*arguments):
        tries.append(await run(*arguments))
        if len(tries) == 1:
            raise StoreUnavailable
        confirmed.set()

    monkeypatch.setattr(usage_writer, "_WRITE_SECONDS", 0)
    monkeypatch.setattr(database, "run", doubtful)
    writer = usage_writer.UsageWriter(database, pytest.fail)
    async with writer.running():
        writer.add(row(1))
        await confirmed.wait()
    assert await run(usage.totals, None, 0, time.time()) == {("admin", "default/m"): [1, 0, 5, 0, 1]}


async def test_since_and_the_retention_leave_out_older_requests(database):
    days = [0.5, 3, 30, 91]
    await database.run(usage.insert, [row(number, age * 86400) for number, age in enumerate(days)])
    async with serving(database) as fleet:
        shown = [
            await command(fleet, "-o", "json", *flags) for flags in (["--since=1d"], [], ["--since=52w"])
        ]
        assert [json.loads(each.stdout)[0]["requests"] for each in shown] == [1, 2, 3]
        await sweep(database, time.time())
        assert len(await database.run(usage.interactive, None, (0, ""), 10)) == 3


async def test_a_trace_has_each_interactive_request_once_and_simulate_reads_it(database, monkeypatch):
    monkeypatch.setattr(routes, "PAGE_ROWS", 2)
    models = ["default/m", "default/m/adapter", "default/coder", "red/coder"]
    first = row(0, 100)
    rows = [first._replace(id=str(number), model=model) for number, model in enumerate(models)]
    rows += [row(4, 90), row(5, batch=True), row(6, status=503, prompt_tokens=0, output_tokens=0)]
    await database.run(usage.insert, rows)
    async with serving(database) as fleet:
        trace = read_trace((await command(fleet, "--trace")).stdout_bytes)
    assert [(round(request.time), request.model) for request in trace] == [
        *[(0, "m"), (0, "m"), (0, "default/coder"), (0, "red/coder"), (10, "m")]
    ]


async def test_the_command_adds_up_by_key_or_model_and_a_name_stays_text(fleet):
    for key, model in [("red", "coder"), ("any", "m"), ("admin", "m")]:
        await ask(fleet, key, model)
    by_key = list(csv.reader((await command(fleet, "--by=key", "-o", "csv")).stdout.splitlines()))
    assert by_key == [
        ["key", "requests", "failed", "prompt_tokens", "cached_tokens", "output_tokens"],
        ["'=1+1", "2", "0", "20", "8", "6"],
        ["admin", "1", "0", "10", "4", "3"],
    ]
    by_model = json.loads((await command(fleet, "--by=model", "-o", "json")).stdout)
    assert [(each["model"], each["outputTokens"]) for each in by_model] == [("m", 6), ("red/coder", 3)]
    assert (await command(fleet, key="red")).stdout.split()[7:] == [
        "=1+1",
        "red/coder",
        "1",
        "0",
        "10",
        "4",
        "3",
    ]


@pytest.mark.parametrize("flags", [["--since=7"], ["--since=0d"], ["--since=-1h"], ["--trace", "--by=key"]])
def test_a_doubtful_flag_is_refused_before_any_call(flags):
    refused = hotseat("usage", *flags)
    assert (refused.exit_code, flags[0].partition("=")[0] in refused.stderr) == (2, True)


async def test_a_bad_query_is_a_400_and_a_gateway_without_a_store_says_how_to_get_one(fleet):
    queries = ["?since=7d", "?since=nan", "?since=-1", "/trace?after=1", "/trace?after=1.0-%00"]
    assert {(await fleet.call(f"/usage{query}", "admin"))[0] for query in queries} == {400}
    async with running() as storeless:
        assert "store.databaseSecret" in (await command(storeless)).stderr


async def test_the_metrics_by_key_are_open_only_while_no_key_has_a_limit():
    lines = [b"admin name=admin", b"slow name=slow"]
    async with running(lambda: keyed(*lines)(), answer) as fleet:
        fleet.apply("a/m")
        for key in ("admin", "admin", "slow"):
            await ask(fleet, key)

        async def output(key):
            text = (await fleet.call("/metrics", key))[1]
            return total(text, "hotseat_gateway_tokens_total", kind="output", model="a/m")

        assert await output(None) == 9
        lines[1] += b" rpm=9"
        assert [await output(key) for key in (None, "slow", "admin")] == [0, 3, 9]
