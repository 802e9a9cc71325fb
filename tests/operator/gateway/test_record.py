"""Each request's id, its line in the log, and its share of the metrics."""

import asyncio
import json
import logging
import re

import pytest
from typer.testing import CliRunner

from hotseat_operator.cli.main import app
from hotseat_shared.http import events
from tests.operator.gateway.fleet import running
from tests.operator.gateway.test_keys import keyed
from tests.processes import total


@pytest.fixture
def log(monkeypatch):
    """Gives a function that runs `hotseat gateway` with `work` as its body, and returns the logged lines."""

    def lines(work, *flags, **environment):
        monkeypatch.setattr("hotseat_operator.kube.programs.gateway.run_gateway", lambda *_: work())
        with monkeypatch.context() as fresh:
            fresh.setattr(logging.root, "handlers", [])
            result = CliRunner().invoke(app, ["gateway", *flags], env=environment, catch_exceptions=False)
        logging.captureWarnings(False)
        for package in ("hotseat_engine", "hotseat_operator"):
            logging.getLogger(package).setLevel(logging.NOTSET)
        return result.stderr.splitlines()

    return lines


async def some_requests():
    async with running(keyed(b"sesame")) as fleet:
        fleet.apply("a/m")
        await fleet.call("/v1/completions?sesame", "sesame", {"prompt": "private"}, **{"X-Request-Id": "one"})
        await fleet.call("/v1/completions", "sesame", {"model": "private"})
        await fleet.call("/v1/models/private", "old-sesame")
        await fleet.call("/private", "sesame")
        await fleet.call("/health")


def test_each_request_is_one_json_line_with_nothing_of_the_clients_but_its_id(log):
    lines = log(some_requests, HOTSEAT_LOG_FORMAT="json")
    parsed = list(map(json.loads, lines))
    assert [(each["status"], each.get("model"), each.get("code")) for each in parsed] == [
        (200, "a/m", None),
        (404, None, "model_not_found"),
        (401, None, "invalid_api_key"),
        (404, None, None),
    ]
    assert (parsed[0]["requestId"], len({each["requestId"] for each in parsed})) == ("one", 4)
    assert re.findall("sesame|private", "".join(lines)) == []


def test_the_flag_wins_over_the_variable(log):
    first = log(some_requests, "--log-format=text", HOTSEAT_LOG_FORMAT="json")[0]
    assert " INFO request one: POST /v1/completions a/m answered 200 in " in first


@pytest.mark.parametrize(
    ("given", "kept"), [("trace-1", True), ("a b", False), ("a" * 129, False), ("", False)]
)
async def test_the_client_and_the_replica_get_the_same_id(given, kept):
    async with running() as fleet:
        fleet.apply("a/m")
        _, text, headers = await fleet.call("/v1/completions", body={}, **{"X-Request-Id": given})
        assert json.loads(text)["id"] == headers["X-Request-Id"]
        assert (headers["X-Request-Id"] == given) == kept
        for path, body in [("/v1/completions", {"stream": True}), ("/nowhere", None)]:
            assert (await fleet.call(path, body=body))[2]["X-Request-Id"]


async def test_a_request_is_open_until_it_ends_and_then_counts_by_how_it_did(monkeypatch):
    async def metric(name, **labels):
        return total((await fleet.call("/metrics"))[1], f"hotseat_gateway_{name}", **labels)

    async def until_open(count):
        while await metric("open_requests") != count:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    async with running() as fleet:
        fleet.apply("a/m")
        for streamed in (True, False):
            await fleet.call("/v1/completions", body={"stream": streamed})
        fleet.apply("a/m", reachable=False)
        shutdown = asyncio.create_task(fleet.reaches("m"))
        await until_open(1)
        shutdown.cancel()
        await until_open(0)
        fleet.apply("a/m", reachable=False, sharing={"timeout": "100ms"})
        status, text, _ = await fleet.call("/v1/completions", body={"stream": True})
        assert (status, "had no replica" in text) == (200, True)
        counts = [await metric("requests_total", model="a/m", code=code) for code in ("200", "499", "503")]
        assert counts == [2, 1, 1]
        assert [await metric(f"{name}_seconds_count") for name in ("request", "first_token")] == [2, 1]
